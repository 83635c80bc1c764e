// RMS norm and layer norm, of whole rows or of each head.
#include "ops/op.h"

namespace tokenmill {
namespace {

class Norm : public Op {
 public:
  Norm(const Record& record, OpContext& context)
      : kernels_(context.kernels),
        x_(context.columns(record, "x")),
        out_(context.columns(record, "out")),
        weight_(record.vector("weight")) {
    const int length = int(weight_.size());
    require(x_.width == out_.width && length > 0 &&
                (length == x_.width || (length % kLanes == 0 && x_.width % length == 0)),
            "a norm does not fit its columns");
    weight_.resize(round_up(length, kLanes));
    if (record.has("bias")) {
      bias_ = record.vector("bias");
      require(bias_.size() == size_t(length), "a norm's bias does not fit its weight");
      bias_.resize(weight_.size());
    }
    settings_ = {.weight = weight_.data(),
                 .bias = bias_.empty() ? nullptr : bias_.data(),
                 .length = length,
                 .eps = record.number("eps"),
                 .centered = record.flag("centered"),
                 .accumulate = record.flag("accumulate")};
  }

  void run(Pass& pass) override {
    pass.for_each_row([&](int row, int) {
      for (int column = 0; column < x_.width; column += settings_.length) {
        kernels_.norm(settings_, x_.row(row) + column, out_.row(row) + column);
      }
    });
  }

 private:
  const Kernels& kernels_;
  View x_, out_;
  std::vector<float> weight_, bias_;
  NormWeights settings_;
};

const RegisterOp<Norm> kNormOp("Norm");

}  // namespace
}  // namespace tokenmill

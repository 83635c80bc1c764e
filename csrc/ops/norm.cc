// RMS norm and layer norm, of whole rows or of each head.
#include "ops/op.h"

namespace tokenmill {
namespace {

class Norm : public RowOp {
 public:
  Norm(const Record& record, OpContext& context)
      : kernels_(context.kernels),
        x_(context.columns(record, "x")),
        out_(context.columns(record, "out")),
        weight_(record.vector("weight")) {
    const int length = int(weight_.size());
    const bool is_ragged = length != x_.width && length % kLanes != 0;
    require(x_.width == out_.width && length > 0 && x_.width % length == 0 &&
                !(is_ragged && record.flag("accumulate")),
            "a norm does not fit its columns");
    weight_.resize(round_up(length, kLanes));
    if (is_ragged) heads_.assign(context.num_workers, std::vector<float>(weight_.size()));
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

 private:
  void run_row(const Pass&, int row, int worker) override {
    for (int column = 0; column < x_.width; column += settings_.length) {
      const float* x = x_.row(row) + column;
      float* out = out_.row(row) + column;
      if (heads_.empty()) {
        kernels_.norm(settings_, x, out);
      } else {
        norm_apart(x, out, heads_[worker]);
      }
    }
  }

  // The kernel takes whole vectors, so it would run into the next head.
  void norm_apart(const float* x, float* out, std::vector<float>& head) const {
    std::fill(std::copy_n(x, settings_.length, head.begin()), head.end(), 0.f);
    kernels_.norm(settings_, head.data(), head.data());
    std::copy_n(head.data(), settings_.length, out);
  }

  const Kernels& kernels_;
  View x_, out_;
  std::vector<float> weight_, bias_;
  std::vector<std::vector<float>> heads_;  // One for each worker, if heads end within a vector.
  NormWeights settings_;
};

const RegisterOp<Norm> kNormOp("Norm");

}  // namespace
}  // namespace tokenmill

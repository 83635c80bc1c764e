// A matmul with its bias, activation and gate, and each row's adapter.
#include <optional>

#include "ops/adapted_matmul.h"

namespace tokenmill {
namespace {

class Linear : public Op {
 public:
  Linear(const Record& record, OpContext& context) : matrix_(context.matrix(record, "parts")) {
    const View x = context.buffer(record, "x"), out = context.buffer(record, "out");
    require(matrix_.inputs() == x.width && matrix_.outputs() == out.width,
            "a matrix does not fit its buffers");
    if (record.has("bias")) bias_ = matrix_.arrange(record.vector("bias"));
    Epilogue epilogue = epilogue_of(record);
    epilogue.bias = bias_.empty() ? nullptr : bias_.data();
    epilogue.gated = matrix_.gated();
    // It would turn the zeros past the last column into halves.
    require(epilogue.activation != Activation::kSigmoid || out.width % kLanes == 0,
            "a matmul with a sigmoid must fill whole vectors of 16");
    product_.emplace(context, matrix_, x, out, epilogue);
  }

  void run(Pass& pass) override {
    product_->project_down(pass);
    product_->run(pass, 0, pass.num_rows());
  }

  bool takes_deferred() const override { return true; }
  std::span<const uint8_t> weights() const override { return matrix_.bytes(); }

 private:
  const PackedMatrix& matrix_;
  std::vector<float> bias_;
  std::optional<AdaptedMatmul> product_;
};

const RegisterOp<Linear> kLinearOp("Linear");

}  // namespace
}  // namespace tokenmill

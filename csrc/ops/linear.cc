// A matmul with its bias, activation and gate.
#include "ops/matmul.h"
#include "ops/op.h"

namespace tokenmill {
namespace {

Activation activation_named(const std::string& name) {
  if (name == "SILU") return Activation::kSilu;
  if (name == "GELU_TANH") return Activation::kGeluTanh;
  require(name == "NONE", "no such activation");
  return Activation::kNone;
}

class Linear : public Op {
 public:
  Linear(const Record& record, OpContext& context)
      : kernels_(context.kernels),
        matmul_(context.shared<Matmul>()),
        matrix_(context.matrix(record, "parts")) {
    const View x = context.buffer(record, "x"), out = context.buffer(record, "out");
    require(matrix_.inputs() == x.width && matrix_.outputs() == out.width,
            "a matrix does not fit its buffers");
    if (record.has("bias")) bias_ = matrix_.arrange(record.vector("bias"));
    const Epilogue epilogue{.bias = bias_.empty() ? nullptr : bias_.data(),
                            .scale = record.number("scale"),
                            .activation = activation_named(record.text("activation")),
                            .gated = matrix_.gated(),
                            .combine = record.flag("accumulate") ? Combine::kAdd
                                       : record.flag("multiply") ? Combine::kMultiply
                                                                 : Combine::kReplace};
    items_ = matmul_items(matrix_, x, out, epilogue);
  }

  void run(Pass& pass) override { matmul_.run(kernels_, pass, items_, pass.num_rows()); }

  std::span<const uint8_t> weights() const override { return matrix_.bytes(); }

 private:
  const Kernels& kernels_;
  Matmul& matmul_;
  const PackedMatrix& matrix_;
  std::vector<float> bias_;
  std::vector<MatmulItem> items_;
};

const RegisterOp<Linear> kLinearOp("Linear");

}  // namespace
}  // namespace tokenmill

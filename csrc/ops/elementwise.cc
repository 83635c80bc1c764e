// Scales and activates some columns, then stores, adds or multiplies them into others.
#include "ops/op.h"

namespace tokenmill {
namespace {

class Elementwise : public RowOp {
 public:
  Elementwise(const Record& record, OpContext& context)
      : kernels_(context.kernels),
        x_(context.columns(record, "x")),
        out_(context.columns(record, "out")),
        epilogue_(epilogue_of(record)) {
    require(x_.width == out_.width, "an elementwise op does not fit its columns");
  }

 private:
  void run_row(const Pass&, int row, int) override {
    kernels_.elementwise(epilogue_, x_.row(row), x_.width, out_.row(row));
  }

  const Kernels& kernels_;
  View x_, out_;
  Epilogue epilogue_;
};

const RegisterOp<Elementwise> kElementwiseOp("Elementwise");

}  // namespace
}  // namespace tokenmill

// What ends a pooling model: the mean or maximum over a text, and the vectors that draws get.
#include <cmath>

#include "ops/op.h"

namespace tokenmill {
namespace {

// Order: a text's rows join by ascending position.
class PoolRows : public Op {
 public:
  PoolRows(const Record& record, OpContext& context)
      : kernels_(context.kernels),
        x_(context.buffer(record, "x")),
        takes_maximum_(record.flag("maximum")) {
    require(context.limits.whole_texts, "only whole texts can be pooled");
  }

  void run(Pass& pass) override {
    pass.pool->run(int(pass.runs.size()), [&](int index, int) {
      const Run& run = pass.runs[index];
      if (run.chunk->draws.size() != 1) return;
      float* out = x_.row(run.first_row);
      for (int row = run.first_row + 1; row < run.first_row + run.num_rows; ++row) {
        join(x_.row(row), out);
      }
      if (!takes_maximum_) kernels_.elementwise({.scale = 1.f / run.num_rows}, out, x_.width, out);
    });
  }

 private:
  void join(const float* x, float* out) const {
    if (!takes_maximum_) return kernels_.elementwise({.combine = Combine::kAdd}, x, x_.width, out);
    for (int i = 0; i < x_.width; ++i) out[i] = std::max(out[i], x[i]) + (x[i] - x[i]);  // For NaN.
  }

  const Kernels& kernels_;
  View x_;
  bool takes_maximum_;
};

class Vectors : public Op {
 public:
  Vectors(const Record& record, OpContext& context) : x_(context.buffer(record, "x")) {}

  void run(Pass& pass) override {
    for (const PendingDraw& draw : pass.draws) {
      Drawn& drawn = pass.results.emplace_back();
      drawn.vector.assign(x_.row(draw.row), x_.row(draw.row) + x_.width);
      const auto is_finite = [](float value) { return std::isfinite(value); };
      drawn.token = std::ranges::all_of(drawn.vector, is_finite) ? 0 : kNotFinite;
    }
  }

 private:
  View x_;
};

const RegisterOp<PoolRows> kPoolRowsOp("PoolRows");
const RegisterOp<Vectors> kVectorsOp("Vectors");

}  // namespace
}  // namespace tokenmill

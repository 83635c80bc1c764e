// Mamba-2's recurrence. A sequence's state is a matrix for each head.
#include "ops/recurrent_state.h"
#include "runtime/scalar_math.h"

namespace tokenmill {
namespace {

class SelectiveScan : public Op {
 public:
  SelectiveScan(const Record& record, OpContext& context)
      : kernels_(context.kernels),
        xbc_(context.columns(record, "xbc")),
        steps_(context.columns(record, "steps")),
        out_(context.columns(record, "out")),
        rates_(record.vector("rates")),
        step_bias_(record.vector("step_bias")),
        skips_(record.vector("skips")),
        num_heads_(steps_.width),
        head_size_(out_.width / num_heads_),
        state_size_(record.integer("state_size")),
        state_(record, context) {
    require(state_size_ > 0 && state_size_ <= kMaxHeadSize, "a scan's state size is out of range");
    num_groups_ = (xbc_.width - out_.width) / (2 * state_size_);
    require(num_groups_ > 0 && num_heads_ % num_groups_ == 0 && head_size_ % kLanes == 0 &&
                head_size_ * num_heads_ == out_.width &&
                xbc_.width == out_.width + 2 * num_groups_ * state_size_ &&
                rates_.size() == size_t(num_heads_) && step_bias_.size() == rates_.size() &&
                skips_.size() == rates_.size(),
            "a scan does not fit its columns");
    const int written = record.integer("out.buffer");
    require(record.integer("xbc.buffer") != written && record.integer("steps.buffer") != written,
            "a scan cannot write over its input");
    require(state_.num_pieces() == num_heads_ && state_.piece_size() == state_size_ * head_size_,
            "a scan does not fit its state");
  }

  void run(Pass& pass) override {
    state_.advance_in_batches(pass, kBatchRows, [&](auto... span) { advance(span...); });
  }

 private:
  static constexpr int kBatchRows = 16;  // Their inputs stay in cache beside the state.

  void advance(int head, const float* from, float* to, int first, int num_rows) const {
    alignas(64) float steps[kBatchRows], decays[kBatchRows] = {};
    find_steps(head, first, num_rows, steps, decays);
    const float* row = xbc_.row(first);
    const float* b = row + out_.width + head / (num_heads_ / num_groups_) * state_size_;
    kernels_.selective_scan({.x = row + head * head_size_,
                             .b = b,
                             .c = b + num_groups_ * state_size_,
                             .out = out_.row(first) + head * head_size_,
                             .stride = xbc_.stride,
                             .out_stride = out_.stride,
                             .num_rows = num_rows,
                             .state_size = state_size_,
                             .head_size = head_size_,
                             .steps = steps,
                             .decays = decays,
                             .skip = skips_[head],
                             .from = from,
                             .to = to});
  }

  // softplus(a) is max(a, 0) + ln(1 + e^-|a|).
  void find_steps(int head, int first, int num_rows, float* steps, float* decays) const {
    const auto exponentiate = [&] {
      kernels_.elementwise({.activation = Activation::kExp}, decays, num_rows, decays);
    };
    for (int i = 0; i < num_rows; ++i) {
      steps[i] = steps_.row(first + i)[head] + step_bias_[head];
      decays[i] = -std::abs(steps[i]);
    }
    exponentiate();
    for (int i = 0; i < num_rows; ++i) {
      steps[i] = float(std::max(steps[i], 0.f) + logarithm(1.0 + decays[i]));
      decays[i] = -rates_[head] * steps[i];
    }
    exponentiate();
  }

  const Kernels& kernels_;
  View xbc_, steps_, out_;
  std::vector<float> rates_, step_bias_, skips_;
  int num_heads_, head_size_, state_size_, num_groups_;
  RecurrentState state_;
};

const RegisterOp<SelectiveScan> kSelectiveScanOp("SelectiveScan");

}  // namespace
}  // namespace tokenmill

// Gated DeltaNet's recurrence. A sequence's state is a matrix for each value head.
#include "ops/recurrent_state.h"
#include "runtime/scalar_math.h"

namespace tokenmill {
namespace {

class DeltaRule : public Op {
 public:
  DeltaRule(const Record& record, OpContext& context)
      : kernels_(context.kernels),
        qkv_(context.columns(record, "qkv")),
        gates_(context.columns(record, "gates")),
        out_(context.columns(record, "out")),
        rates_(record.vector("rates")),
        step_bias_(record.vector("step_bias")),
        num_heads_(int(rates_.size())),
        key_size_(record.integer("key_size")),
        gate_run_(record.integer("gate_run")),
        tiled_(record.flag("tiled")),
        state_(record, context) {
    require(num_heads_ > 0 && key_size_ > 0 && key_size_ <= kMaxHeadSize && gate_run_ > 0,
            "a delta rule needs heads, keys and gates");
    value_size_ = out_.width / num_heads_;
    num_key_heads_ = (qkv_.width - out_.width) / (2 * key_size_);
    require(num_key_heads_ > 0 && num_heads_ % num_key_heads_ == 0 && value_size_ % kLanes == 0 &&
                value_size_ * num_heads_ == out_.width &&
                qkv_.width == 2 * num_key_heads_ * key_size_ + out_.width &&
                gates_.width == 2 * num_heads_ && num_heads_ % gate_run_ == 0 &&
                step_bias_.size() == rates_.size(),
            "a delta rule does not fit its columns");
    require(record.integer("qkv.buffer") != record.integer("out.buffer"),
            "a delta rule cannot write over its input");
    require(state_.num_pieces() == num_heads_ && state_.piece_size() == key_size_ * value_size_,
            "a delta rule does not fit its state");
  }

  void run(Pass& pass) override {
    state_.advance_in_batches(pass, kBatchRows, [&](auto... span) { advance(span...); });
  }

 private:
  static constexpr int kBatchRows = 64;  // Their queries and keys stay in cache.

  void advance(int head, const float* from, float* to, int first, int num_rows) const {
    alignas(64) float strengths[kBatchRows] = {}, decays[kBatchRows] = {};
    find_gates(head, first, num_rows, strengths, decays);
    const int key_head = tiled_ ? head % num_key_heads_ : head / (num_heads_ / num_key_heads_);
    const int key_width = num_key_heads_ * key_size_;
    const float* row = qkv_.row(first);
    kernels_.delta_rule({.q = row + key_head * key_size_,
                         .k = row + key_width + key_head * key_size_,
                         .v = row + 2 * key_width + head * value_size_,
                         .out = out_.row(first) + head * value_size_,
                         .stride = qkv_.stride,
                         .out_stride = out_.stride,
                         .num_rows = num_rows,
                         .key_size = key_size_,
                         .value_size = value_size_,
                         .strengths = strengths,
                         .decays = decays,
                         .from = from,
                         .to = to});
  }

  // softplus(a) is max(a, 0) + ln(1 + e^-|a|).
  void find_gates(int head, int first, int num_rows, float* strengths, float* decays) const {
    const int column = head / gate_run_ * 2 * gate_run_ + head % gate_run_;
    const auto step = [&](int i) {
      return gates_.row(first + i)[column + gate_run_] + step_bias_[head];
    };
    const auto exponentiate = [&] {
      kernels_.elementwise({.activation = Activation::kExp}, decays, num_rows, decays);
    };
    for (int i = 0; i < num_rows; ++i) {
      strengths[i] = gates_.row(first + i)[column];
      decays[i] = -std::abs(step(i));
    }
    kernels_.elementwise({.activation = Activation::kSigmoid}, strengths, num_rows, strengths);
    exponentiate();
    for (int i = 0; i < num_rows; ++i) {
      decays[i] = float(-rates_[head] * (std::max(step(i), 0.f) + logarithm(1.0 + decays[i])));
    }
    exponentiate();
  }

  const Kernels& kernels_;
  View qkv_, gates_, out_;
  std::vector<float> rates_, step_bias_;
  int num_heads_, key_size_, gate_run_, value_size_, num_key_heads_;
  bool tiled_;
  RecurrentState state_;
};

const RegisterOp<DeltaRule> kDeltaRuleOp("DeltaRule");

}  // namespace
}  // namespace tokenmill

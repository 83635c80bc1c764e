// A causal convolution of each channel. A sequence's state is its last few inputs.
#include "ops/recurrent_state.h"

namespace tokenmill {
namespace {

class Convolve : public Op {
 public:
  Convolve(const Record& record, OpContext& context)
      : kernels_(context.kernels),
        x_(context.columns(record, "x")),
        out_(context.columns(record, "out")),
        taps_(record.vector("taps")),
        bias_(record.has("bias") ? record.vector("bias") : std::vector<float>(x_.width)),
        num_taps_(int(taps_.size() / x_.width)),
        silu_(record.flag("silu")),
        state_(record, context) {
    require(num_taps_ >= 2 && num_taps_ <= kMaxTaps && taps_.size() % x_.width == 0 &&
                bias_.size() == size_t(x_.width) && out_.width == x_.width,
            "a convolution does not fit its columns");
    require(record.integer("x.buffer") != record.integer("out.buffer"),
            "a convolution cannot write over its input");
    channels_ = x_.width / state_.num_pieces();
    require(channels_ % kLanes == 0 && channels_ * state_.num_pieces() == x_.width &&
                state_.piece_size() == channels_ * (num_taps_ - 1),
            "a convolution does not fit its state");
  }

  void run(Pass& pass) override {
    state_.advance(pass, [&](int piece, const float* from, float* to, int row, int num_rows) {
      const int first = piece * channels_;
      kernels_.convolve({.x = x_.row(row) + first,
                         .out = out_.row(row) + first,
                         .x_stride = x_.stride,
                         .out_stride = out_.stride,
                         .num_rows = num_rows,
                         .num_channels = channels_,
                         .num_taps = num_taps_,
                         .taps = &taps_[first],
                         .tap_stride = size_t(x_.width),
                         .bias = &bias_[first],
                         .silu = silu_,
                         .from = from,
                         .to = to});
    });
  }

 private:
  const Kernels& kernels_;
  View x_, out_;
  std::vector<float> taps_, bias_;
  int num_taps_, channels_;  // The channels are those of one piece.
  bool silu_;
  RecurrentState state_;
};

const RegisterOp<Convolve> kConvolveOp("Convolve");

}  // namespace
}  // namespace tokenmill

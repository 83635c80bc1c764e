// Turns a row of logits into a token and its report. It keeps nothing from one draw to the next.
#pragma once

#include <vector>

#include "runtime/memory.h"
#include "step/step.h"
#include "targets/kernels.h"

namespace tokenmill {

class Sampler {
 public:
  // A row of logits is padded with minus infinity to a multiple of this.
  static constexpr int kPadding = 64;

  Sampler(const Kernels& kernels, int vocab_size);

  // The logits are finite.
  Drawn draw(const float* logits, const Chunk& chunk, const Draw& draw);

 private:
  const float* apply_mask(const float* logits, const std::string& mask);
  const float* apply_rules(const float* logits, const Chunk& chunk, const Draw& draw);
  void apply_penalties(float* logits, const Chunk& chunk, const Draw& draw);
  bool is_empty(const float* logits) const;

  void weigh(const float* logits, float max, const Sampling& sampling);
  void keep_nucleus(float top_p);
  int pick(double fraction) const;
  const float* scale_kept(const float* logits, float temperature);

  void report(const float* logits, const Sampling& sampling, Drawn& drawn);
  int rank_of(const float* logits, int token) const;
  std::vector<int> best_tokens(const float* logits, int count) const;

  const Kernels& kernels_;
  int vocab_size_, width_;
  Mapping memory_;
  float *masked_, *processed_, *weights_;
  int* counts_;  // All zero between draws.
};

}  // namespace tokenmill

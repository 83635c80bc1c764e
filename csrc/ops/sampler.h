// Turns a row of logits into a token and its report. It keeps nothing from one draw to the next.
#pragma once

#include <span>
#include <vector>

#include "runtime/memory.h"
#include "runtime/thread_pool.h"
#include "step/step.h"
#include "targets/kernels.h"

namespace tokenmill {

class Sampler {
 public:
  Sampler(const Kernels& kernels, int vocab_size);

  // The logits are finite, and padded with minus infinity to whole runs. If there is a pool, its
  // threads share the passes over them.
  Drawn draw(const float* logits, const Chunk& chunk, const Draw& draw, ThreadPool* pool);

  // How many of the best tokens decide the draw, or 0 if others can. Where it is not 0, only
  // logit_bias raises a logit.
  static int count_candidates(const Draw& draw);

  // Of such a draw: the last candidate's logit after all rules. With some logits at minus infinity
  // it is no higher than with all of them.
  float least_candidate(const float* logits, const Chunk& chunk, const Draw& draw,
                        ThreadPool* pool);

 private:
  template <class Use>
  void for_each_slice(const Use& use) const;
  int find_best(const float* logits);
  std::span<const float> gather(const float* row, float least);

  const float* apply_mask(const float* logits, const std::string& mask);
  const float* rule_out(const float* logits, const Sampling& sampling);
  bool outweigh(const float* logits, int first, int best);
  const float* apply_rules(const float* logits, const Chunk& chunk, const Draw& draw);
  void apply_penalties(float* logits, const Chunk& chunk, const Draw& draw);
  bool is_empty(const float* logits) const;

  float find_kth(const float* logits, float max, int k);
  void weigh(const float* logits, float max, const Sampling& sampling);
  float find_nucleus(float top_p);
  bool is_kept(int token, float edge) const {
    return weights_[token] >= edge && weights_[token] > 0;
  }
  int pick(float edge, double fraction);
  const float* scale_kept(const float* logits, float edge, float temperature);

  void report(const float* logits, const Sampling& sampling, Drawn& drawn);
  int rank_of(const float* logits, int token) const;
  std::vector<int> best_tokens(const float* logits, int count) const;

  const Kernels& kernels_;
  ThreadPool* pool_ = nullptr;
  int vocab_size_, width_, num_runs_;
  int num_tops_;  // tops_ is padded to whole runs too, so that the kernels can read it.
  Mapping memory_;
  float *masked_, *processed_, *weights_, *gathered_;
  int* counts_;            // All zero between draws.
  float *tops_, *masses_;  // Each run's largest value, and the sum of its weights.
};

}  // namespace tokenmill

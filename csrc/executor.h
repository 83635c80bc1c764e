// Runs steps of a finished program.
#pragma once

#include <chrono>
#include <vector>

#include "multiplier.h"
#include "program.h"
#include "sampler.h"
#include "step.h"

namespace tokenmill {

// Wall time so far in the two phases of an op: preparing or caching, then the main work.
struct OpSeconds {
  double first = 0, second = 0;
};

class Executor {
 public:
  Executor(const Kernels& kernels, Pool& pool, const Program& program, int vocab_size,
           int num_blocks);

  // If `logits` is not null, it receives the row of each draw.
  std::vector<Drawn> run(const Step& step, float* logits = nullptr);

  int vocab_size() const { return limits_.vocab_size; }

  // Times later steps, from zero. The last entry is the output head, then sampling.
  void start_profile() { profile_.assign(program_.ops().size() + 1, {}); }
  const std::vector<OpSeconds>& profile() const { return profile_; }

 private:
  struct PendingDraw {
    int row;  // In the pass; after `drop_unwanted_rows`, among the rows that remain.
    const Chunk* chunk;
    const Draw* draw;
  };

  void run_pass();
  void clear_padding();
  void compute_angles();
  void read_ahead(size_t first_op);
  void execute(const EmbedOp& op);
  void execute(const NormOp& op);
  void execute(const LinearOp& op);
  void execute(const AttentionOp& op);
  void drop_unwanted_rows();
  void sample(std::vector<Drawn>& results, float* logits);

  template <class Body>
  void for_each_row(const Body& body);
  void lap(double OpSeconds::* phase);

  const Kernels& kernels_;
  Pool& pool_;
  const Program& program_;
  StepLimits limits_;
  Multiplier multiplier_;
  PagedAttention attention_;
  std::vector<Sampler> samplers_;               // One per worker.
  std::vector<std::vector<float>> embeddings_;  // One row per worker.
  std::vector<std::vector<float>> angles_;      // Per rope and row: the cosines, then the sines.
  Mapping logit_memory_;
  View logits_;

  std::vector<Row> rows_;
  std::vector<PendingDraw> draws_;

  std::vector<OpSeconds> profile_;
  size_t current_op_ = 0;
  std::chrono::steady_clock::time_point lap_start_;
};

}  // namespace tokenmill

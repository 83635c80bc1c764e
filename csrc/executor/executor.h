// Builds a program's ops, and runs steps through them, pass by pass.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <vector>

#include "ops/op.h"

namespace tokenmill {

// tokenmill.models.ops.Program
struct Program {
  std::vector<Record> ops;
  std::vector<int> buffer_widths;
  // Each lists the ops that a step may take, in order. With none, a step takes them all.
  std::vector<std::vector<int>> routes{};
};

// Some positions of one stage of a tower: a run of ops in which positions meet only in sheets.
struct TowerPiece {
  int first_op, end_op;
  int start, end, num_positions;
  std::vector<Sheet> sheets;
  std::span<const int32_t> places;  // The row and column of each position, if its ops rotate.
};

class Executor {
 public:
  Executor(const Kernels& kernels, int num_workers, const std::deque<PackedMatrix>& matrices,
           const Program& program, int vocab_size, int num_blocks);
  Executor(const Executor&) = delete;  // The ops point into it.

  // The pool has `num_workers` threads. If `logits` is not null, it receives the row of each draw.
  std::vector<Drawn> run(ThreadPool& pool, const Step& step, float* logits = nullptr,
                         size_t route = 0);

  void run(ThreadPool& pool, const TowerPiece& piece);

  int vocab_size() const { return context_.limits.vocab_size; }

  std::span<uint8_t> block(int number) const {
    require(number >= 0 && number < context_.limits.num_blocks, "a block number is out of range");
    return context_.cache.block(number);
  }

  // One past the highest block that a step has named. Any thread may ask.
  int touched_blocks() const { return touched_blocks_.load(std::memory_order_relaxed); }

  // What the ops will take in time, beside the cache. Any thread may ask.
  size_t unwritten_bytes() const { return context_.unwritten_bytes; }

  // Times each op in later steps, from zero.
  void start_profile() { profile_.assign(ops_.size(), {}); }
  const std::vector<OpSeconds>& profile() const { return profile_; }

 private:
  struct Stop {
    size_t op;
    std::span<const uint8_t> next_weights;
  };
  using Route = std::vector<Stop>;

  Route route_through(const std::vector<int>& ops) const;
  void start_pass();
  void run_ops(size_t first, size_t end);
  void finish_pass();

  Arena buffer_memory_;
  OpContext context_;
  int usual_pass_rows_;  // A span that sees both ways may make a pass longer.
  bool is_tower_;
  std::vector<std::unique_ptr<Op>> ops_;
  std::vector<Route> routes_;
  const Route* route_ = nullptr;  // Of the current step.
  Pass pass_;
  std::atomic<int> touched_blocks_{0};
  std::vector<OpSeconds> profile_;
};

}  // namespace tokenmill

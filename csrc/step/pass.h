// One forward pass: some rows of a step, on their way through the ops.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "runtime/check.h"
#include "runtime/thread_pool.h"
#include "step/step.h"

namespace tokenmill {

// Some columns of a buffer. Columns past a buffer's width, up to a whole group, are zero.
struct View {
  float* data;
  size_t stride;
  int width;

  float* row(int index) const { return data + index * stride; }
};

struct Row {
  int token, position;
  std::array<int, 3> rope_position;  // In time, down a picture, and across it.
  const Span* span = nullptr;

  // One past the last position that it may see.
  int end_seen() const { return span && span->both_ways ? span->end : position + 1; }
};

// Memory that outlives the passes of a tower, with an entry for each position of its input.
using Sheet = std::span<uint8_t>;

// Consecutive rows of one sequence. Each may see the positions of its tables up to its own.
struct Run {
  int first_row, num_rows;
  const Chunk* chunk;

  const int32_t* blocks(int group) const { return chunk->tables[group].data(); }
};

struct PendingDraw {
  int row;
  const Chunk* chunk;
  const Draw* draw;
  std::vector<float> vector{};  // What earlier ops have for its result.
};

// Wall time in the two phases of an op, for profiles.
struct OpSeconds {
  double first = 0, second = 0;
};

struct Pass {
  ThreadPool* pool = nullptr;
  std::vector<Row> rows;
  std::vector<Run> runs;
  std::vector<PendingDraw> draws;  // By ascending row.
  // Grows whenever the rows change, so that ops can keep what they derive from them.
  uint64_t rows_version = 0;

  std::span<const Sheet> sheets;  // Of a tower.
  int num_positions = 0;          // In the whole of its current stage.

  std::vector<Drawn> results;  // Of the whole step so far.
  float* logits = nullptr;     // If not null, it receives the row of each result.

  std::span<const uint8_t> next_weights;  // Of the next op that has any.

  // Work that earlier ops have left for each row, in order. A job takes microseconds to hand over,
  // which is more than a norm does, so one job does all of it.
  std::vector<std::function<void(int row, int worker)>> deferred;

  OpSeconds* seconds = nullptr;  // Of the current op, if it is being timed.
  std::chrono::steady_clock::time_point lap_start;

  int num_rows() const { return int(rows.size()); }

  Sheet sheet(int number) const {
    require(number >= 0 && size_t(number) < sheets.size(), "no such sheet");
    return sheets[number];
  }

  // Calls body(row, worker) for each row, on the thread pool.
  template <class Body>
  void for_each_row(const Body& body, int least_rows = 1) const {
    const int task_rows =
        std::max(least_rows, std::clamp(num_rows() / pool->size(), num_rows() < 8 ? 2 : 1, 8));
    pool->run(divide_up(num_rows(), task_rows), [&](int task, int worker) {
      const int end = std::min(num_rows(), (task + 1) * task_rows);
      for (int row = task * task_rows; row < end; ++row) body(row, worker);
    });
  }

  void run_deferred(int row, int worker) const {
    for (const auto& work : deferred) work(row, worker);
  }

  void finish_deferred() {
    if (deferred.empty()) return;
    // A draft's rows share cache lines in their KV block, so one worker takes them all.
    const int run_rows = num_rows() / std::max(1, int(runs.size()));
    for_each_row([&](int row, int worker) { run_deferred(row, worker); },
                 run_rows <= 16 ? run_rows : 1);
    deferred.clear();
  }

  const Run& run_of(int row) const {
    return std::ranges::upper_bound(runs, row, {}, &Run::first_row)[-1];
  }

  // Counts the time since the last lap toward one phase of the current op.
  void lap(double OpSeconds::* phase) {
    if (!seconds) return;
    const auto now = std::chrono::steady_clock::now();
    seconds->*phase += std::chrono::duration<double>(now - lap_start).count();
    lap_start = now;
  }
};

}  // namespace tokenmill

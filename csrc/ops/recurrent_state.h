// What a recurrent op keeps for each sequence: pieces of floats, which start as zeros.
#pragma once

#include "ops/op.h"

namespace tokenmill {

class RecurrentState {
 public:
  // Declares the record's field `state`, a tokenmill.models.ops.StateShape.
  RecurrentState(const Record& record, OpContext& context)
      : cache_(context.cache),
        shape_{record.integer("state.num_pieces"), record.integer("state.piece_size")},
        index_(context.cache.add_state(shape_)) {}

  int num_pieces() const { return shape_.num_pieces; }
  int piece_size() const { return shape_.piece_size; }

  // Calls body(piece, from, to, first_row, num_rows), on the thread pool, for consecutive spans of
  // each run. The body finds the piece as it was before those rows at `from`, and leaves it at `to`
  // as it is after them. The two are the same or do not overlap. A span ends wherever the engine
  // wants the state kept, so no bit may depend on the spans.
  template <class Body>
  void advance(const Pass& pass, const Body& body) const {
    const int num_runs = int(pass.runs.size());
    pass.pool->run(num_pieces() * num_runs, [&](int task, int) {
      advance(pass, pass.runs[task % num_runs], task / num_runs, body);
    });
  }

  // The same, in spans of at most `batch_rows`.
  template <class Body>
  void advance_in_batches(const Pass& pass, int batch_rows, const Body& body) const {
    advance(pass, [&](int piece, const float* from, float* to, int first, int num_rows) {
      for (int row = first; row < first + num_rows; row += batch_rows, from = to) {
        body(piece, from, to, row, std::min(batch_rows, first + num_rows - row));
      }
    });
  }

 private:
  template <class Body>
  void advance(const Pass& pass, const Run& run, int piece, const Body& body) const {
    const Chunk& chunk = *run.chunk;
    const int start = pass.rows[run.first_row].position, end = start + run.num_rows;
    // Between saves, and between passes, the state waits in the blocks of the next save.
    auto next = std::ranges::upper_bound(chunk.saves, start, {}, &Save::first);
    const auto target = [&] {
      return (next == chunk.saves.end() ? chunk.tables.back() : next->second).data();
    };
    const int32_t* from = target();
    if (start == chunk.start) {
      const Table& source = chunk.state_from.empty() ? chunk.tables.back() : chunk.state_from;
      from = start ? source.data() : nullptr;
    } else if (next != chunk.saves.begin() && next[-1].first == start) {
      from = next[-1].second.data();
    }
    for (int position = start;; ++next) {
      const int stop = next == chunk.saves.end() ? end : std::min(end, next->first);
      const int32_t* to = target();
      body(piece, cache_.piece(index_, piece, from), cache_.piece(index_, piece, to),
           run.first_row + position - start, stop - position);
      if (stop == end) break;
      from = to;
      position = stop;
    }
  }

  const KvCache& cache_;
  StateShape shape_;
  int index_;
};

}  // namespace tokenmill

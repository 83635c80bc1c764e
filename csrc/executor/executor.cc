#include "executor/executor.h"

#include <algorithm>
#include <numeric>

namespace tokenmill {
namespace {

constexpr int kMaxPositions = 1 << 24;  // Each is exact in a float.
constexpr int kMaxPassRows = 1 << 16;

// Whether the chunk starts from a state that the pass has yet to compute. Ops take a pass's runs
// in any order, so it must wait for the next one.
bool reads_state_of(const Pass& pass, const Chunk& chunk) {
  if (chunk.state_from.empty()) return false;
  Table read = chunk.state_from;
  std::ranges::sort(read);
  const auto is_read = [&](const Table& written) {
    return std::ranges::any_of(written,
                               [&](int block) { return std::ranges::binary_search(read, block); });
  };
  return std::ranges::any_of(pass.runs, [&](const Run& run) {
    return is_read(run.chunk->tables.back()) ||
           std::ranges::any_of(run.chunk->saves, is_read, &Save::second);
  });
}

// Follows a chunk's spans, position by position.
class RowMaker {
 public:
  explicit RowMaker(const Chunk& chunk)
      : chunk_(chunk), next_(chunk.spans.begin()), shift_(chunk.rope_shift) {}

  Row at(int position) {
    if (next_ != chunk_.spans.end() && position == next_->end) shift_ += next_++->rope_shift();
    const int turn = position + shift_;
    Row row{chunk_.tokens[position - chunk_.tokens_from], position, {turn, turn, turn}};
    if (next_ == chunk_.spans.end() || position < next_->start) return row;
    row.span = &*next_;
    if (const int columns = next_->columns) {
      const int first = next_->start + shift_, index = position - next_->start;
      row.rope_position = {first, first + index / columns, first + index % columns};
    }
    return row;
  }

 private:
  const Chunk& chunk_;
  std::vector<Span>::const_iterator next_;
  int shift_;
};

}  // namespace

Executor::Executor(const Kernels& kernels, int num_workers,
                   const std::deque<PackedMatrix>& matrices, const Program& program, int vocab_size,
                   int num_blocks)
    : context_{kernels, num_workers, matrices, {vocab_size, num_blocks, kMaxPositions}} {
  require(vocab_size > 0, "the vocabulary is empty");
  std::vector<std::vector<int>> routes = program.routes;
  if (routes.empty()) {
    std::vector<int>& all = routes.emplace_back(program.ops.size());
    std::iota(all.begin(), all.end(), 0);
  }
  for (const std::vector<int>& ops : routes) {
    for (const int op : ops) require(size_t(op) < program.ops.size(), "no such op");
  }
  const std::string last = routes[0].empty() ? "" : program.ops[routes[0].back()].type;
  is_tower_ = last == "WriteRows" || last == "WriteKv";
  require(is_tower_ || last == "Logits" || last == "Vectors",
          "a program must end in logits, vectors or a sheet");
  const auto largest = [&](const char* field, int least) {
    for (const Record& record : program.ops) {
      if (record.has(field)) least = std::max(least, record.integer(field));
    }
    return least;
  };
  usual_pass_rows_ = largest("pass_rows", kPassRows);
  context_.limits.longest_both_ways = largest("both_ways", 0);
  context_.pass_rows = std::max(usual_pass_rows_, context_.limits.longest_both_ways);
  require(context_.pass_rows <= kMaxPassRows, "an op asks for too large a pass");
  for (const int width : program.buffer_widths) {
    require(width > 0 && width <= kMaxWidth, "a buffer is empty or too wide");
    context_.buffers.push_back(allocate_rows(buffer_memory_, context_.pass_rows, width));
  }
  for (const Record& record : program.ops) {
    const auto factory = op_factories().find(record.type);
    if (factory == op_factories().end())
      throw std::invalid_argument("no op is named " + record.type);
    ops_.push_back(factory->second(record, context_));
  }
  context_.cache.allocate(num_blocks);

  for (const std::vector<int>& ops : routes) routes_.push_back(route_through(ops));
  route_ = &routes_[0];
}

Executor::Route Executor::route_through(const std::vector<int>& ops) const {
  const auto weights = [&](size_t index) { return ops_[ops[index % ops.size()]]->weights(); };
  require(std::ranges::any_of(ops, [&](int op) { return !ops_[op]->weights().empty(); }),
          "a program must have a matmul");
  Route route;
  for (size_t index = 0; index < ops.size(); ++index) {
    size_t next = index + 1;  // After the head comes the start of the next pass.
    while (weights(next).empty()) ++next;
    route.push_back({size_t(ops[index]), weights(next)});
  }
  return route;
}

std::vector<Drawn> Executor::run(ThreadPool& pool, const Step& step, float* logits, size_t route) {
  require(route < routes_.size(), "no such route");
  route_ = &routes_[route];
  require(!is_tower_, "a tower takes no steps");
  const int touched = check_step(step, context_.limits, context_.cache.groups());
  touched_blocks_.store(std::max(touched, touched_blocks()), std::memory_order_relaxed);
  for (const auto& [source, target] : step.copies) context_.cache.copy_block(source, target);
  int64_t rows_left = 0;
  for (const Chunk& chunk : step.chunks) rows_left += chunk.end - chunk.start;
  const int num_passes = int(divide_up(rows_left, usual_pass_rows_));
  const bool whole_texts = context_.limits.whole_texts;
  const int pass_rows = rows_left && !whole_texts ? divide_up(rows_left, num_passes) : kMaxPassRows;

  pass_.pool = &pool;
  pass_.logits = logits;
  pass_.results.clear();
  start_pass();
  for (const Chunk& chunk : step.chunks) {
    const bool is_full = whole_texts && pass_.num_rows() + chunk.end > kPassRows;
    if (is_full || reads_state_of(pass_, chunk)) finish_pass();
    auto draw = chunk.draws.begin();
    RowMaker maker(chunk);
    for (int position = chunk.start; position < chunk.end; ++position) {
      const Row next = maker.at(position);
      // A row stays in one pass with all that it sees ahead.
      const int num_together = next.end_seen() - position;
      if (pass_.num_rows() + num_together > context_.pass_rows) finish_pass();
      const int row = pass_.num_rows();
      if (row == 0 || position == chunk.start) pass_.runs.push_back({row, 0, &chunk});
      ++pass_.runs.back().num_rows;
      pass_.rows.push_back(next);
      for (; draw != chunk.draws.end() && draw->position == position; ++draw) {
        pass_.draws.push_back({row, &chunk, &*draw});
      }
      if (--rows_left == 0 || (pass_.num_rows() >= pass_rows && num_together == 1)) finish_pass();
    }
  }
  return std::move(pass_.results);
}

void Executor::run(ThreadPool& pool, const TowerPiece& piece) {
  const int num_rows = piece.end - piece.start;
  require(is_tower_, "the program is not a tower");
  require(piece.first_op >= 0 && size_t(piece.end_op) <= route_->size(), "no such op");
  require(piece.start >= 0 && num_rows > 0 && num_rows <= context_.pass_rows &&
              piece.end <= piece.num_positions && piece.num_positions <= kMaxPositions,
          "a piece's positions are out of range");
  require(piece.places.empty() || piece.places.size() >= 2 * size_t(piece.end),
          "a position has no place");
  const Chunk no_adapter;
  start_pass();
  pass_.pool = &pool;
  pass_.sheets = piece.sheets;
  pass_.num_positions = piece.num_positions;
  pass_.runs.push_back({0, num_rows, &no_adapter});
  for (int position = piece.start; position < piece.end; ++position) {
    Row& row = pass_.rows.emplace_back(Row{0, position, {position, 0, 0}});
    if (!piece.places.empty()) std::copy_n(&piece.places[2 * position], 2, &row.rope_position[1]);
  }
  run_ops(piece.first_op, piece.end_op);
}

void Executor::finish_pass() {
  run_ops(0, route_->size());
  start_pass();
}

void Executor::start_pass() {
  pass_.rows.clear();
  pass_.runs.clear();
  pass_.draws.clear();
  pass_.deferred.clear();
  ++pass_.rows_version;
}

void Executor::run_ops(size_t first, size_t end) {
  if (!profile_.empty()) pass_.lap_start = std::chrono::steady_clock::now();
  // An overflow in an earlier pass could have left NaN in the padding, which survives a weight of
  // zero.
  for (const View& buffer : context_.buffers) {
    const int padded = round_up(buffer.width, kGroupSize);
    for (int row = 0; row < pass_.num_rows(); ++row) {
      std::fill(buffer.row(row) + buffer.width, buffer.row(row) + padded, 0);
    }
  }
  for (size_t index = first; index < end && !pass_.rows.empty(); ++index) {
    const auto& [op, next_weights] = (*route_)[index];
    pass_.next_weights = next_weights;
    pass_.seconds = profile_.empty() ? nullptr : &profile_[op];
    if (!ops_[op]->takes_deferred()) pass_.finish_deferred();
    ops_[op]->run(pass_);
    // A profile charges each op with its own work.
    if (pass_.seconds || index + 1 == end) pass_.finish_deferred();
    pass_.lap(&OpSeconds::second);
  }
}

}  // namespace tokenmill

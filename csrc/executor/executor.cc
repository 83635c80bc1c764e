#include "executor/executor.h"

#include <algorithm>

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

}  // namespace

Executor::Executor(const Kernels& kernels, int num_workers,
                   const std::deque<PackedMatrix>& matrices, const Program& program, int vocab_size,
                   int num_blocks)
    : context_{kernels, num_workers, matrices, {vocab_size, num_blocks, kMaxPositions}} {
  require(vocab_size > 0, "the vocabulary is empty");
  const std::string last = program.ops.empty() ? "" : program.ops.back().type;
  require(last == "Logits" || last == "Vectors", "a program must end in logits or vectors");
  for (const Record& record : program.ops) {
    if (!record.has("pass_rows")) continue;
    context_.pass_rows = std::max(context_.pass_rows, record.integer("pass_rows"));
  }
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

  require(std::ranges::any_of(ops_, [](const auto& op) { return !op->weights().empty(); }),
          "a program must have a matmul");
  for (size_t index = 0; index < ops_.size(); ++index) {
    size_t next = index + 1;  // After the head comes the start of the next pass.
    while (ops_[next % ops_.size()]->weights().empty()) ++next;
    next_weights_.push_back(ops_[next % ops_.size()]->weights());
  }
}

std::vector<Drawn> Executor::run(ThreadPool& pool, const Step& step, float* logits) {
  const int touched = check_step(step, context_.limits, context_.cache.groups());
  touched_blocks_.store(std::max(touched, touched_blocks()), std::memory_order_relaxed);
  for (const auto& [source, target] : step.copies) context_.cache.copy_block(source, target);
  int64_t rows_left = 0;
  for (const Chunk& chunk : step.chunks) rows_left += chunk.end - chunk.start;
  const int num_passes = int(divide_up(rows_left, context_.pass_rows));
  const bool whole_texts = context_.limits.whole_texts;
  const int pass_rows = rows_left && !whole_texts ? divide_up(rows_left, num_passes) : 0;

  pass_.pool = &pool;
  pass_.logits = logits;
  pass_.results.clear();
  start_pass();
  for (const Chunk& chunk : step.chunks) {
    const bool is_full = whole_texts && pass_.num_rows() + chunk.end > kPassRows;
    if (is_full || reads_state_of(pass_, chunk)) {
      run_pass();
      start_pass();
    }
    auto draw = chunk.draws.begin();
    for (int position = chunk.start; position < chunk.end; ++position) {
      const int row = pass_.num_rows();
      if (row == 0 || position == chunk.start) pass_.runs.push_back({row, 0, &chunk});
      ++pass_.runs.back().num_rows;
      pass_.rows.push_back({chunk.tokens[position - chunk.tokens_from], position});
      for (; draw != chunk.draws.end() && draw->position == position; ++draw) {
        pass_.draws.push_back({row, &chunk, &*draw});
      }
      if (--rows_left == 0 || pass_.num_rows() == pass_rows) {
        run_pass();
        start_pass();
      }
    }
  }
  return std::move(pass_.results);
}

void Executor::start_pass() {
  pass_.rows.clear();
  pass_.runs.clear();
  pass_.draws.clear();
  ++pass_.rows_version;
}

void Executor::run_pass() {
  if (!profile_.empty()) pass_.lap_start = std::chrono::steady_clock::now();
  // An overflow in an earlier pass could have left NaN in the padding, which survives a weight of
  // zero.
  for (const View& buffer : context_.buffers) {
    const int end = round_up(buffer.width, kGroupSize);
    for (int row = 0; row < pass_.num_rows(); ++row) {
      std::fill(buffer.row(row) + buffer.width, buffer.row(row) + end, 0);
    }
  }
  for (size_t index = 0; index < ops_.size() && !pass_.rows.empty(); ++index) {
    pass_.next_weights = next_weights_[index];
    pass_.seconds = profile_.empty() ? nullptr : &profile_[index];
    ops_[index]->run(pass_);
    pass_.lap(&OpSeconds::second);
  }
}

}  // namespace tokenmill

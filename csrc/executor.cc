#include "executor.h"

#include <algorithm>
#include <limits>

#include "check.h"
#include "scalar_math.h"

namespace tokenmill {
namespace {

constexpr int kLogitRows = 48;  // At a time: a row of logits can take a megabyte.
constexpr int kTaskRows = 8;

StepLimits checked_limits(const Program& program, int vocab_size, int num_blocks) {
  program.logits();
  require(vocab_size > 0 && vocab_size <= program.num_tokens(),
          "the vocabulary exceeds the model's");
  const size_t block_bytes =
      PagedAttention::block_bytes(program.attention_shape(), program.num_layers());
  require(num_blocks > 0 && size_t(num_blocks) <= (size_t{1} << 46) / block_bytes,
          "the number of blocks is out of range");
  return {vocab_size, num_blocks, program.num_positions()};
}

}  // namespace

Executor::Executor(const Kernels& kernels, Pool& pool, const Program& program, int vocab_size,
                   int num_blocks)
    : kernels_(kernels),
      pool_(pool),
      program_(program),
      limits_(checked_limits(program, vocab_size, num_blocks)),
      multiplier_(kernels, pool),
      attention_(kernels, pool, program.attention_shape(), program.num_layers(), num_blocks),
      embeddings_(pool.size()),
      angles_(program.ropes().size()) {
  for (int worker = 0; worker < pool.size(); ++worker) samplers_.emplace_back(kernels, vocab_size);
  const size_t stride = round_up(program.logits().head->outputs(), Sampler::kPadding) + kLanes;
  logit_memory_ = Mapping(kLogitRows * stride * sizeof(float));
  logits_ = {logit_memory_.data<float>(), stride, vocab_size};
}

std::vector<Drawn> Executor::run(const Step& step, float* logits) {
  check_step(step, limits_);
  for (const auto& [source, target] : step.copies) attention_.copy_block(source, target);
  int64_t rows_left = 0;
  for (const Chunk& chunk : step.chunks) rows_left += chunk.end - chunk.start;
  const size_t pass_rows =
      rows_left ? divide_up(rows_left, int(divide_up(rows_left, kPassRows))) : 0;

  std::vector<Drawn> results;
  rows_.clear();
  draws_.clear();
  for (const Chunk& chunk : step.chunks) {
    auto draw = chunk.draws.begin();
    for (int position = chunk.start; position < chunk.end; ++position) {
      for (; draw != chunk.draws.end() && draw->position == position; ++draw) {
        draws_.push_back({int(rows_.size()), &chunk, &*draw});
      }
      rows_.push_back({chunk.tokens[position - chunk.tokens_from], position, chunk.blocks.data()});
      if (--rows_left == 0 || rows_.size() == pass_rows) {
        run_pass();
        sample(results, logits);
        rows_.clear();
        draws_.clear();
      }
    }
  }
  return results;
}

void Executor::run_pass() {
  if (!profile_.empty()) lap_start_ = std::chrono::steady_clock::now();
  clear_padding();
  compute_angles();
  attention_.plan(rows_);
  for (current_op_ = 0; current_op_ < program_.ops().size() && !rows_.empty(); ++current_op_) {
    std::visit([&](const auto& op) { execute(op); }, program_.ops()[current_op_]);
    lap(&OpSeconds::second);
  }
}

void Executor::read_ahead(size_t first_op) {
  const Weights* next = program_.logits().head;
  for (const Op& op : std::span(program_.ops()).subspan(first_op)) {
    if (const LinearOp* linear = std::get_if<LinearOp>(&op)) {
      next = linear->weights;
      break;
    }
  }
  pool_.read_ahead(next->strip(0), next->num_bytes());
}

void Executor::lap(double OpSeconds::* phase) {
  if (profile_.empty()) return;
  const auto now = std::chrono::steady_clock::now();
  profile_[current_op_].*phase += std::chrono::duration<double>(now - lap_start_).count();
  lap_start_ = now;
}

template <class Body>
void Executor::for_each_row(const Body& body) {
  const int count = int(rows_.size());
  pool_.run(divide_up(count, kTaskRows), [&](int task, int worker) {
    for (int row = task * kTaskRows; row < std::min(count, (task + 1) * kTaskRows); ++row)
      body(row, worker);
  });
}

// An overflow in an earlier pass could have left NaN there, which survives a weight of zero.
void Executor::clear_padding() {
  for (const View& buffer : program_.buffers()) {
    const int end = round_up(buffer.width, kGroupSize);
    for (int row = 0; row < int(rows_.size()); ++row)
      std::fill(buffer.row(row) + buffer.width, buffer.row(row) + end, 0);
  }
}

// Computed per pass: a table for a long context would take tens of megabytes.
void Executor::compute_angles() {
  for (size_t index = 0; index < angles_.size(); ++index) {
    const Rope& rope = program_.ropes()[index];
    const size_t count = rope.frequencies.size();
    angles_[index].resize(rows_.size() * 2 * count);
    for_each_row([&](int row, int) {
      float* out = angles_[index].data() + row * 2 * count;
      for (size_t i = 0; i < count; ++i) {
        // The product is rounded to fp32, as it was when the model was trained.
        const auto [sine, cosine] = sine_cosine(float(rows_[row].position) * rope.frequencies[i]);
        out[i] = float(cosine) * rope.magnitude;
        out[count + i] = float(sine) * rope.magnitude;
      }
    });
  }
}

void Executor::execute(const EmbedOp& op) {
  const Weights& table = *op.table;
  for_each_row([&](int row, int worker) {
    const int entry = op.by_position ? rows_[row].position : rows_[row].token;
    const int strip = entry / kStripWidth;
    std::vector<float>& values = embeddings_[worker];
    values.resize(table.depth());
    kernels_.read_column(table.format_of(strip), table.strip(strip), entry % kStripWidth,
                         table.depth(), table.input_scales(), values.data());
    float* out = op.out.row(row);
    for (int k = 0; k < op.out.width; ++k)
      out[k] = values[k] * op.scale + (op.by_position ? out[k] : 0);
  });
}

void Executor::execute(const NormOp& op) {
  const NormWeights weights{op.weight.data(), op.bias.empty() ? nullptr : op.bias.data(),
                            op.length,        op.eps,
                            op.centered,      op.accumulate};
  for_each_row([&](int row, int) {
    for (int column = 0; column < op.x.width; column += op.length) {
      kernels_.norm(weights, op.x.row(row) + column, op.out.row(row) + column);
    }
  });
}

void Executor::execute(const LinearOp& op) {
  multiplier_.prepare(*op.weights, op.x, int(rows_.size()));
  lap(&OpSeconds::first);
  read_ahead(current_op_ + 1);
  multiplier_.multiply(*op.weights, op.out,
                       {op.bias.empty() ? nullptr : op.bias.data(), op.activation, 0,
                        op.weights->gated(), op.accumulate});
}

void Executor::execute(const AttentionOp& op) {
  const AttentionShape shape = program_.attention_shape();
  const AttentionLayer& layer = op.layer;
  for_each_row([&](int row, int) {
    if (op.rope) {
      const int pairs = int(program_.ropes()[*op.rope].frequencies.size());
      const float* cosines = angles_[*op.rope].data() + row * 2 * pairs;
      kernels_.rotate(layer.q.row(row), shape.num_heads, shape.head_size, cosines, cosines + pairs,
                      pairs);
      kernels_.rotate(layer.k.row(row), shape.num_kv_heads, shape.head_size, cosines,
                      cosines + pairs, pairs);
    }
    attention_.write(layer, row, rows_[row]);
  });
  if (layer.index + 1 == program_.num_layers()) drop_unwanted_rows();
  lap(&OpSeconds::first);
  attention_.attend(layer);
}

// The cache is complete, so from here on a row matters only if somebody draws from it.
void Executor::drop_unwanted_rows() {
  int kept = 0, previous = -1;
  for (PendingDraw& pending : draws_) {
    const int row = pending.row;
    if (row != previous) {
      if (row != kept) {
        for (const View& buffer : program_.buffers())
          std::copy_n(buffer.row(row), buffer.stride, buffer.row(kept));
        rows_[kept] = rows_[row];
      }
      previous = row;
      ++kept;
    }
    pending.row = kept - 1;
  }
  if (size_t(kept) < rows_.size()) {
    rows_.resize(kept);
    attention_.plan(rows_);
  }
}

void Executor::sample(std::vector<Drawn>& results, float* logits) {
  const LogitsOp& op = program_.logits();
  const Epilogue epilogue{nullptr, op.soft_cap != 0 ? Activation::kSoftCap : Activation::kNone,
                          op.soft_cap, false, false};
  const int vocab_size = limits_.vocab_size;
  auto pending = draws_.begin();
  for (int first = 0; first < int(rows_.size()); first += kLogitRows) {
    const int count = std::min(kLogitRows, int(rows_.size()) - first);
    multiplier_.prepare(*op.head, {op.x.row(first), op.x.stride, op.x.width}, count);
    read_ahead(0);
    multiplier_.multiply(*op.head, logits_, epilogue);
    // The head may have more rows than the tokenizer has tokens. Those are never drawn.
    for (int row = 0; row < count; ++row) {
      std::fill(logits_.row(row) + vocab_size,
                logits_.row(row) + round_up(vocab_size, Sampler::kPadding),
                -std::numeric_limits<float>::infinity());
    }
    lap(&OpSeconds::first);

    const auto end =
        std::find_if(pending, draws_.end(), [&](const auto& d) { return d.row >= first + count; });
    const size_t base = results.size();
    results.resize(base + (end - pending));
    pool_.run(int(end - pending), [&](int index, int worker) {
      const auto& [row, chunk, draw] = pending[index];
      results[base + index] = samplers_[worker].draw(logits_.row(row - first), *chunk, *draw);
      if (logits)
        std::copy_n(logits_.row(row - first), vocab_size, logits + (base + index) * vocab_size);
    });
    pending = end;
    lap(&OpSeconds::second);
  }
}

}  // namespace tokenmill

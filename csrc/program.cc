#include "program.h"

#include <algorithm>

#include "check.h"

namespace tokenmill {

Program::Program(const Kernels& kernels, Pool& pool, const std::vector<int>& buffer_widths)
    : kernels_(kernels), pool_(pool) {
  for (const int width : buffer_widths) {
    require(width > 0 && width <= kMaxWidth, "a buffer is empty or too wide");
    // The extra vector keeps rows of a power-of-two width out of each other's cache sets.
    const size_t stride = round_up(width, kGroupSize) + kLanes;
    uint8_t* memory = buffer_memory_.allocate(kPassRows * stride * sizeof(float));
    buffers_.push_back({reinterpret_cast<float*>(memory), stride, width});
  }
}

View Program::view(Columns columns) const {
  require(columns.buffer >= 0 && size_t(columns.buffer) < buffers_.size(), "no such buffer");
  const View& buffer = buffers_[columns.buffer];
  require(
      columns.offset >= 0 && columns.width > 0 && columns.width <= buffer.width - columns.offset,
      "columns lie outside their buffer");
  require(columns.width == buffer.width ||
              (columns.offset % kLanes == 0 && columns.width % kLanes == 0),
          "part of a buffer must be whole vectors of 16");
  return {buffer.data + columns.offset, buffer.stride, columns.width};
}

View Program::whole(Columns columns) const {
  const View result = view(columns);
  require(result.width == buffers_[columns.buffer].width, "this op needs a whole buffer");
  return result;
}

const Weights& Program::weights_at(int index) const {
  require(index >= 0 && size_t(index) < weights_.size(), "no such weights");
  return weights_[index];
}

int Program::add_weights(const WeightSpec& spec) {
  weights_.emplace_back(spec, kernels_, pool_, weight_memory_);
  return int(weights_.size()) - 1;
}

int Program::add_rope(Rope rope) {
  ropes_.push_back(std::move(rope));
  return int(ropes_.size()) - 1;
}

void Program::add_embed(Columns out, int table, float scale, bool by_position) {
  const Weights& weights = weights_at(table);
  require(!weights.gated() && weights.inputs() == out.width,
          "an embedding does not fit its buffer");
  ops_.push_back(EmbedOp{whole(out), &weights, scale, by_position});
  int& limit = by_position ? num_positions_ : num_tokens_;
  limit = std::min(limit, weights.outputs());
}

void Program::add_norm(Columns x, Columns out, std::vector<float> weight,
                       std::optional<std::vector<float>> bias, float eps, bool centered,
                       bool accumulate) {
  NormOp op{view(x), view(out), std::move(weight), {}, 0, eps, centered, accumulate};
  const size_t length = op.weight.size(), width = x.width;
  require(x.width == out.width && length > 0 &&
              (length == width || (length % kLanes == 0 && width % length == 0)),
          "a norm does not fit its columns");
  require(!bias || bias->size() == length, "a norm's bias does not fit its weight");
  op.length = int(length);
  op.weight.resize(round_up(length, kLanes));
  if (bias) (op.bias = std::move(*bias)).resize(op.weight.size());
  ops_.push_back(std::move(op));
}

void Program::add_linear(Columns x, Columns out, int index, std::optional<std::vector<float>> bias,
                         Activation activation, bool accumulate) {
  const Weights& weights = weights_at(index);
  require(weights.inputs() == x.width && weights.outputs() == out.width,
          "a matrix does not fit its buffers");
  ops_.push_back(LinearOp{whole(x), whole(out), &weights,
                          bias ? weights.arrange(*bias) : std::vector<float>(), activation,
                          accumulate});
}

void Program::add_attention(Columns q, Columns k, Columns v, Columns out, int head_size,
                            float scale, std::optional<int> rope, std::optional<int> window,
                            std::optional<float> soft_cap) {
  const AttentionLayer layer{num_layers_,
                             view(q),
                             view(k),
                             view(v),
                             view(out),
                             scale,
                             soft_cap.value_or(0),
                             window.value_or(std::numeric_limits<int>::max())};
  require(head_size > 0 && head_size % kLanes == 0 && head_size <= kMaxHeadSize,
          "the head size must be a multiple of 16, up to 256");
  require(k.width % head_size == 0 && q.width % k.width == 0 && v.width == k.width &&
              out.width == q.width,
          "queries, keys and values do not fit together");
  require(q.width / k.width <= kMaxQueries, "more than 96 query heads share one KV head");
  const AttentionShape shape{q.width / head_size, k.width / head_size, head_size};
  require(num_layers_ == 0 || shape == shape_, "every layer needs the same heads");
  require(!rope || (*rope >= 0 && size_t(*rope) < ropes_.size() &&
                    2 * ropes_[*rope].frequencies.size() <= size_t(head_size)),
          "the rotary frequencies do not fit a head");
  require(layer.window > 0, "a window must be positive");
  shape_ = shape;
  ++num_layers_;
  ops_.push_back(AttentionOp{layer, rope});
}

void Program::add_logits(Columns x, int head, std::optional<float> soft_cap) {
  const Weights& weights = weights_at(head);
  require(!weights.gated() && weights.inputs() == x.width,
          "the output head does not fit its buffer");
  logits_ = LogitsOp{whole(x), &weights, soft_cap.value_or(0)};
  num_tokens_ = std::min(num_tokens_, weights.outputs());
}

const LogitsOp& Program::logits() const {
  require(logits_ && num_layers_ > 0, "a program needs attention and logits");
  return *logits_;
}

}  // namespace tokenmill

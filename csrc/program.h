// A model's ops, weights and buffers, checked as they are added. See tokenmill.ops for what
// each op means.
#pragma once

#include <deque>
#include <limits>
#include <optional>
#include <variant>
#include <vector>

#include "paged_attention.h"
#include "weights.h"

namespace tokenmill {

// A larger step is split into passes, which keeps the buffers small and in cache.
constexpr int kPassRows = 384;

struct Columns {
  int buffer, width, offset;
};

struct Rope {
  std::vector<float> frequencies;
  float magnitude;
};

struct EmbedOp {
  View out;
  const Weights* table;
  float scale;
  bool by_position;
};

struct NormOp {
  View x, out;
  std::vector<float> weight, bias;
  int length;
  float eps;
  bool centered, accumulate;
};

struct LinearOp {
  View x, out;
  const Weights* weights;
  std::vector<float> bias;
  Activation activation;
  bool accumulate;
};

struct AttentionOp {
  AttentionLayer layer;
  std::optional<int> rope;
};

struct LogitsOp {
  View x;
  const Weights* head;
  float soft_cap;
};

using Op = std::variant<EmbedOp, NormOp, LinearOp, AttentionOp>;

class Program {
 public:
  Program(const Kernels& kernels, Pool& pool, const std::vector<int>& buffer_widths);

  // These two return the number by which ops refer to the result.
  int add_weights(const WeightSpec& spec);
  int add_rope(Rope rope);

  void add_embed(Columns out, int table, float scale, bool by_position);
  void add_norm(Columns x, Columns out, std::vector<float> weight,
                std::optional<std::vector<float>> bias, float eps, bool centered, bool accumulate);
  void add_linear(Columns x, Columns out, int weights, std::optional<std::vector<float>> bias,
                  Activation activation, bool accumulate);
  void add_attention(Columns q, Columns k, Columns v, Columns out, int head_size, float scale,
                     std::optional<int> rope, std::optional<int> window,
                     std::optional<float> soft_cap);
  void add_logits(Columns x, int head, std::optional<float> soft_cap);

  const std::vector<Op>& ops() const { return ops_; }
  const LogitsOp& logits() const;
  const std::vector<View>& buffers() const { return buffers_; }
  const std::vector<Rope>& ropes() const { return ropes_; }
  AttentionShape attention_shape() const { return shape_; }
  int num_layers() const { return num_layers_; }
  int num_tokens() const { return num_tokens_; }        // That every table has a row for.
  int num_positions() const { return num_positions_; }  // Likewise.

 private:
  View view(Columns columns) const;
  View whole(Columns columns) const;
  const Weights& weights_at(int index) const;

  const Kernels& kernels_;
  Pool& pool_;
  Arena weight_memory_, buffer_memory_;
  std::deque<Weights> weights_;
  std::vector<View> buffers_;
  std::vector<Rope> ropes_;
  std::vector<Op> ops_;
  std::optional<LogitsOp> logits_;
  AttentionShape shape_;
  int num_layers_ = 0, num_tokens_ = kMaxWidth, num_positions_ = 1 << 24;  // Exact in a float.
};

}  // namespace tokenmill

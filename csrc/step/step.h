// The work of one step, as tokenmill.engine.step describes it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "cache/layout.h"

namespace tokenmill {

struct Adapter;

struct Sampling {
  float temperature = 0;
  int top_k = 0;
  float top_p = 1, min_p = 0;
  float repetition_penalty = 1, frequency_penalty = 0, presence_penalty = 0;
  int penalty_window = 0;
  std::vector<std::pair<int, float>> logit_bias;
  std::optional<std::vector<int>> allowed_token_ids;
  std::optional<int> num_logprobs;
  std::optional<std::vector<int>> logprob_token_ids;
  bool report_processed = false, report_logits = false;
  std::vector<std::pair<int, int>> ruled_out;
  std::optional<int> timestamps_from;
  int aligned_positions = 0;

  bool has_penalties() const {
    return repetition_penalty != 1 || frequency_penalty != 0 || presence_penalty != 0;
  }
};

struct Draw {
  int position = 0;
  std::shared_ptr<const Sampling> sampling;
  uint64_t seed = 0;
  std::vector<int> banned;
  std::optional<std::string> mask;
  std::optional<int> given;
};

using Table = std::vector<int32_t>;
using Save = std::pair<int, Table>;  // The blocks that get the state before this position.

constexpr int kNoBlock = -1;  // In a table, behind the window.

// Positions whose rows read what a tower has made.
struct Span {
  int start = 0, end = 0;
  int columns = 0;  // If not 0, its positions form a grid of this width.
  bool both_ways = false;
  std::span<const uint8_t> encoded;

  // How much further its rotary positions reach than its length. It is 0 or less.
  int rope_shift() const {
    return columns ? std::max(columns, (end - start) / columns) - (end - start) : 0;
  }
};

struct Chunk {
  int start = 0, end = 0, num_prompt_tokens = 0;
  int tokens_from = 0;  // `tokens` holds positions tokens_from to end - 1. Penalties need all.
  std::vector<int> tokens;
  std::vector<Table> tables;  // One for each cache group.
  std::vector<Draw> draws;
  Table state_from{};  // If it is empty, the state is read from its table.
  std::vector<Save> saves{};
  std::shared_ptr<const Adapter> adapter{};
  int pair_start = std::numeric_limits<int>::max();  // Where the second token type begins.
  std::vector<Span> spans{};                         // Those that it touches, in order.
  int rope_shift = 0;  // The sum of those of the spans that have ended before it.
  std::span<const uint8_t> hidden{};
  std::span<uint8_t> kept{};
  Table vocabulary{};  // The first id of each run, and one past its last.
};

struct Step {
  std::vector<Chunk> chunks;
  std::vector<std::pair<int, int>> copies;
};

// In place of a token, when the logits hold NaN or infinity.
constexpr int kNotFinite = -1;

struct Drawn {
  int token = 0;
  float logprob = 0;
  int rank = 0;
  std::vector<std::tuple<int, float, int>> top;
  std::vector<float> vector{};  // Of a pooling model, or the attention of alignment heads.
};

struct StepLimits {
  int vocab_size, num_blocks, num_positions;
  bool whole_texts = false;   // Each chunk starts at position 0, and stays in one pass.
  int longest_both_ways = 0;  // Of a span that sees both ways.
};

// Throws unless every index that the step holds is in range. Returns one past the highest block.
int check_step(const Step& step, const StepLimits& limits, std::span<const GroupShape> groups);

}  // namespace tokenmill

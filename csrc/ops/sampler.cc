#include "ops/sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "runtime/check.h"
#include "runtime/scalar_math.h"

namespace tokenmill {
namespace {

constexpr float kRuledOut = -std::numeric_limits<float>::infinity();
constexpr float kLargestLogit = 1e30f;  // Extreme penalties and biases stop here.
constexpr int kSliceSize = 8192;        // The tokens of one task, when threads share a draw.

// The finaliser of SplitMix64.
uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// In [0, 1). A function of its arguments alone, so drafts and preemption cannot advance it.
double random_fraction(uint64_t seed, int index) {
  return double(mix(mix(seed) + (uint64_t(index) + 1) * 0x9e3779b97f4a7c15) >> 11) * 0x1p-53;
}

// The largest float in [low, high] that passes a test which `low` passes and which fails from some
// value on. Bisecting the bits takes at most 32 vector passes, far less than a sort.
template <class Test>
float largest_passing(float low, float high, const Test& passes) {
  const auto flip = [](int32_t bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; };
  const auto value = [&](int64_t order) { return std::bit_cast<float>(flip(int32_t(order))); };
  int64_t passing = flip(std::bit_cast<int32_t>(low)), limit = flip(std::bit_cast<int32_t>(high));
  while (passing < limit) {
    const int64_t middle = passing + (limit - passing + 1) / 2;
    if (passes(value(middle))) {
      passing = middle;
    } else {
      limit = middle - 1;
    }
  }
  return value(passing);
}

void set_bounded(float& logit, float value) {
  if (logit != kRuledOut) logit = std::clamp(value, -kLargestLogit, kLargestLogit);
}

}  // namespace

Sampler::Sampler(const Kernels& kernels, int vocab_size)
    : kernels_(kernels),
      vocab_size_(vocab_size),
      width_(round_up(vocab_size, kRunSize)),
      num_runs_(width_ / kRunSize),
      num_tops_(round_up(num_runs_, kRunSize)),
      memory_(sizeof(float) * (5 * width_ + num_tops_ + num_runs_)),
      masked_(memory_.data<float>()),
      processed_(masked_ + width_),
      weights_(processed_ + width_),
      gathered_(weights_ + width_),
      counts_(memory_.data<int>() + 4 * width_),
      tops_(masked_ + 5 * width_),
      masses_(tops_ + num_tops_) {
  std::fill_n(tops_, num_tops_, kRuledOut);
}

template <class Use>
void Sampler::for_each_slice(const Use& use) const {
  if (!pool_) return use(0, width_);
  pool_->run(divide_up(width_, kSliceSize), [&](int slice, int) {
    use(slice * kSliceSize, std::min(kSliceSize, width_ - slice * kSliceSize));
  });
}

// The first of the largest. It fills tops_.
int Sampler::find_best(const float* logits) {
  for_each_slice([&](int first, int count) {
    kernels_.run_maxima(logits + first, count, tops_ + first / kRunSize);
  });
  const int first = kernels_.argmax(tops_, num_tops_) * kRunSize;
  return first + kernels_.argmax(logits + first, kRunSize);
}

// The runs that reach `least`, or the whole row if they are too many to repay a copy. A count or
// sum of the values from `least` on has the same bits in both, since the other runs add zeros.
std::span<const float> Sampler::gather(const float* row, float least) {
  const int count = kernels_.count_at_least(tops_, num_tops_, least);
  if (3 * count > num_runs_) return {row, row + width_};
  float* end = gathered_;
  for (int run = 0; run < num_runs_; ++run) {
    if (tops_[run] >= least) end = std::copy_n(row + run * kRunSize, kRunSize, end);
  }
  return {gathered_, end};
}

Drawn Sampler::draw(const float* logits, const Chunk& chunk, const Draw& draw, ThreadPool* pool) {
  pool_ = pool;
  const Sampling& sampling = *draw.sampling;
  const float* reported = draw.mask ? apply_mask(logits, *draw.mask) : logits;
  Drawn drawn;
  const bool narrows = !sampling.ruled_out.empty() || sampling.timestamps_from;
  if (narrows && sampling.num_logprobs && sampling.logprob_token_ids) {
    report(reported, sampling, drawn);  // For its list alone.
  }
  if (narrows) reported = rule_out(reported, sampling);
  if (draw.given) {
    drawn.token = *draw.given;
  } else {
    const float* processed = apply_rules(reported, chunk, draw);
    drawn.token = find_best(processed);
    if (const auto first = sampling.timestamps_from;
        first && outweigh(processed, *first, drawn.token)) {
      for (float* row : {masked_, processed_}) std::fill_n(row, *first, kRuledOut);
      drawn.token = find_best(processed);
    }
    if (sampling.temperature > 0 && std::isfinite(processed[drawn.token])) {
      weigh(processed, processed[drawn.token], sampling);
      const float edge = sampling.top_p < 1 ? find_nucleus(sampling.top_p) : 0;
      const int index = draw.position + 1 - chunk.num_prompt_tokens;
      drawn.token = pick(edge, random_fraction(draw.seed, index));
      if (sampling.report_processed) processed = scale_kept(processed, edge, sampling.temperature);
    }
    if (sampling.report_processed) reported = processed;
  }
  if (sampling.num_logprobs) report(reported, sampling, drawn);
  return drawn;
}

int Sampler::count_candidates(const Draw& draw) {
  const Sampling& sampling = *draw.sampling;
  if (draw.given || sampling.num_logprobs || sampling.allowed_token_ids ||
      !sampling.ruled_out.empty() || sampling.timestamps_from || sampling.repetition_penalty < 1 ||
      sampling.frequency_penalty < 0 || sampling.presence_penalty < 0) {
    return 0;
  }
  return sampling.temperature > 0 ? std::max(sampling.top_k, 0) : 1;
}

float Sampler::least_candidate(const float* logits, const Chunk& chunk, const Draw& draw,
                               ThreadPool* pool) {
  pool_ = pool;
  if (draw.mask) logits = apply_mask(logits, *draw.mask);
  logits = apply_rules(logits, chunk, draw);
  // Bans are lifted if they leave nothing, which the missing tokens may change.
  if (std::ranges::any_of(draw.banned, [&](int token) { return logits[token] > kRuledOut; })) {
    return kRuledOut;
  }
  const float max = logits[find_best(logits)];
  const int count = count_candidates(draw);
  return count == 1 || max == kRuledOut ? max : find_kth(logits, max, count);
}

bool Sampler::is_empty(const float* logits) const {
  return !(logits[kernels_.argmax(logits, width_)] > kRuledOut);
}

const float* Sampler::apply_mask(const float* logits, const std::string& mask) {
  std::fill_n(masked_, width_, kRuledOut);
  for (int first = 0; first < vocab_size_; first += 8) {
    const uint8_t bits = mask[first / 8];
    if (bits == 0xff) {
      std::copy_n(logits + first, 8, masked_ + first);
      continue;
    }
    for (unsigned rest = bits; rest; rest &= rest - 1) {
      const int token = first + std::countr_zero(rest);
      masked_[token] = logits[token];
    }
  }
  return masked_;
}

const float* Sampler::rule_out(const float* logits, const Sampling& sampling) {
  if (logits != masked_) std::copy_n(logits, width_, masked_);
  for (const auto& [first, end] : sampling.ruled_out) {
    std::fill(masked_ + first, masked_ + end, kRuledOut);
  }
  return masked_;
}

// Whether the tokens from `first` on are together likelier than each of the others.
bool Sampler::outweigh(const float* logits, int first, int best) {
  if (best >= first) return true;
  const int start = first / kRunSize * kRunSize, count = width_ - start;
  kernels_.exponentiate(logits + start, count, logits[best], 1, kRuledOut, 0, weights_);
  std::fill_n(weights_, first - start, 0.f);
  return kernels_.sum_at_least(weights_, count, 0) > 1;
}

const float* Sampler::apply_rules(const float* logits, const Chunk& chunk, const Draw& draw) {
  const Sampling& sampling = *draw.sampling;
  if (!sampling.allowed_token_ids && draw.banned.empty() && sampling.logit_bias.empty() &&
      !sampling.has_penalties()) {
    return logits;
  }
  const auto keep_allowed = [&] {
    if (sampling.allowed_token_ids) {
      std::fill_n(processed_, width_, kRuledOut);
      for (const int token : *sampling.allowed_token_ids) processed_[token] = logits[token];
      if (!is_empty(processed_)) return;
    }
    std::copy_n(logits, width_, processed_);
  };
  keep_allowed();
  for (const int token : draw.banned) processed_[token] = kRuledOut;
  if (!draw.banned.empty() && is_empty(processed_)) keep_allowed();
  for (const auto& [token, bias] : sampling.logit_bias)
    set_bounded(processed_[token], processed_[token] + bias);
  if (sampling.has_penalties()) apply_penalties(processed_, chunk, draw);
  return processed_;
}

void Sampler::apply_penalties(float* logits, const Chunk& chunk, const Draw& draw) {
  const Sampling& sampling = *draw.sampling;
  const int window = sampling.penalty_window;
  const int first = window ? std::max(0, draw.position + 1 - window) : 0;
  const int first_counted = window ? first : chunk.num_prompt_tokens;
  // Bit 0: seen at all. The rest: how often in the output, or in the window.
  for (int position = first; position <= draw.position; ++position) {
    int& count = counts_[chunk.tokens[position]];
    count = (count | 1) + (position < first_counted ? 0 : 2);
  }
  for (int position = first; position <= draw.position; ++position) {
    const int token = chunk.tokens[position], count = std::exchange(counts_[token], 0);
    if (count == 0) continue;
    float value = logits[token];
    value = value > 0 ? value / sampling.repetition_penalty : value * sampling.repetition_penalty;
    if (count > 1)
      value = value - sampling.frequency_penalty * float(count / 2) - sampling.presence_penalty;
    set_bounded(logits[token], value);
  }
}

// The k-th largest logit, or minus infinity if k leaves out none. It needs tops_.
float Sampler::find_kth(const float* logits, float max, int k) {
  float kth = kRuledOut;
  if (k <= 0 || k >= vocab_size_) return kth;
  const auto kth_of = [&](std::span<const float> values) {
    return largest_passing(kth, max, [&](float threshold) {
      return kernels_.count_at_least(values.data(), int(values.size()), threshold) >= k;
    });
  };
  kth = kth_of({tops_, tops_ + num_tops_});  // No higher than the k-th logit.
  return kth_of(gather(logits, kth));
}

// Leaves each token's unnormalised probability in weights_, and their tops in tops_. The best
// token's is 1.
void Sampler::weigh(const float* logits, float max, const Sampling& sampling) {
  const float kth = find_kth(logits, max, sampling.top_k);
  for_each_slice([&](int first, int count) {
    kernels_.exponentiate(logits + first, count, max, 1 / sampling.temperature, kth, sampling.min_p,
                          weights_ + first);
    kernels_.run_maxima(weights_ + first, count, tops_ + first / kRunSize);
  });
}

// The least weight that stays.
float Sampler::find_nucleus(float top_p) {
  const double wanted = double(top_p) * kernels_.sum_at_least(weights_, width_, 0);
  std::span<const float> high;
  // Rounding is monotonic, so these fixed-order sums never grow with the threshold.
  const auto mass = [&](float least) {
    return kernels_.sum_at_least(high.data(), int(high.size()), least);
  };
  // A few runs usually hold the nucleus, so the search starts among the highest.
  float low = 1, limit;
  do {
    limit = std::exchange(low, low > 0x1p-24f ? low / 16 : 0);
    high = gather(weights_, low);
  } while (low > 0 && mass(low) < wanted);
  const float edge =
      largest_passing(low, limit, [&](float least) { return mass(least) >= wanted; });
  // Tokens that tie at the edge stay, lowest id first, until the mass is reached.
  double kept = mass(std::nextafter(edge, 2.f));
  for (int run = 0; run < num_runs_; ++run) {
    const std::span weights(weights_ + run * kRunSize, kRunSize);
    if (tops_[run] < edge || std::ranges::count(weights, edge) == 0) continue;
    for (float& weight : weights) {
      if (weight != edge) continue;
      if (kept > 0 && kept >= wanted) weight = 0;
      kept += edge;
    }
  }
  return edge;
}

// Walks the cumulative weights from `edge` on, in token order: over runs first, then within one.
int Sampler::pick(float edge, double fraction) {
  for_each_slice([&](int first, int count) {
    for (int run = first / kRunSize; run < (first + count) / kRunSize; ++run) {
      const float* weights = weights_ + run * kRunSize;
      masses_[run] = tops_[run] < edge ? 0 : kernels_.sum_at_least(weights, kRunSize, edge);
    }
  });
  const double target = fraction * std::accumulate(masses_, masses_ + num_runs_, 0.0);
  double passed = 0;
  int run = 0;
  // The same additions as above, and the target is below their total, so the run found has mass.
  for (; run + 1 < num_runs_ && passed + masses_[run] <= target; ++run) passed += masses_[run];
  int picked = 0;
  for (int token = run * kRunSize; token < (run + 1) * kRunSize && passed <= target; ++token) {
    if (!is_kept(token, edge)) continue;
    picked = token;
    passed += weights_[token];
  }
  return picked;
}

const float* Sampler::scale_kept(const float* logits, float edge, float temperature) {
  for (int token = 0; token < width_; ++token) {
    processed_[token] = is_kept(token, edge) ? logits[token] / temperature : kRuledOut;
  }
  return processed_;
}

void Sampler::report(const float* logits, const Sampling& sampling, Drawn& drawn) {
  const int best = find_best(logits);
  float max = 0, log_total = 0;
  if (!sampling.report_logits) {
    max = logits[best];
    for_each_slice([&](int first, int count) {
      kernels_.exponentiate(logits + first, count, max, 1, kRuledOut, 0, weights_ + first);
    });
    log_total = float(logarithm(kernels_.sum_at_least(weights_, width_, 0)));
  }
  const auto value_of = [&](int token) {
    const float value = logits[token] - max - log_total;
    return std::isnan(value) ? kRuledOut : value;
  };
  drawn.logprob = value_of(drawn.token);
  drawn.rank = rank_of(logits, drawn.token);
  if (!drawn.top.empty()) return;
  if (sampling.logprob_token_ids) {
    for (const int token : *sampling.logprob_token_ids) {
      drawn.top.emplace_back(token, value_of(token), rank_of(logits, token));
    }
  } else {
    for (const int token : best_tokens(logits, std::min(*sampling.num_logprobs, vocab_size_))) {
      drawn.top.emplace_back(token, value_of(token), int(drawn.top.size()) + 1);
    }
  }
}

int Sampler::rank_of(const float* logits, int token) const {
  const float own = logits[token];
  int rank = 1;
  for (int first = 0; first < vocab_size_; first += kRunSize) {
    if (tops_[first / kRunSize] < own) continue;
    const int end = std::min(first + kRunSize, vocab_size_), split = std::clamp(token, first, end);
    for (int other = first; other < split; ++other) rank += logits[other] >= own;
    for (int other = split; other < end; ++other) rank += logits[other] > own;
  }
  return rank;
}

std::vector<int> Sampler::best_tokens(const float* logits, int count) const {
  const auto better = [&](int a, int b) {
    return logits[a] != logits[b] ? logits[a] > logits[b] : a < b;
  };
  std::vector<int> heap;  // The worst of the best so far is in front.
  for (int token = 0; token < count; ++token) heap.push_back(token);
  if (count == 0) return heap;
  std::make_heap(heap.begin(), heap.end(), better);
  float worst = logits[heap.front()];
  for (int token = count; token < vocab_size_; ++token) {
    if (!(tops_[token / kRunSize] > worst)) token |= kRunSize - 1;  // On to the next run.
    if (!(logits[token] > worst)) continue;
    std::pop_heap(heap.begin(), heap.end(), better);
    heap.back() = token;
    std::push_heap(heap.begin(), heap.end(), better);
    worst = logits[heap.front()];
  }
  std::sort_heap(heap.begin(), heap.end(), better);
  return heap;
}

}  // namespace tokenmill

// Passes over a row of logits, from which the sampler is built.

constexpr int kChains = 4;  // Independent sums, to hide the latency of an addition.

static_assert(kChains * kLanes == kRunSize);

// NaN never wins.
INLINE float max_of_run(const float* x) {
  Floats top = splat(-kInfinity);
  UNROLL for (int c = 0; c < kChains; ++c) top = max(load(x + c * kLanes), top);
  return lane(max_of_lanes(top), 0);
}

void run_maxima(const float* x, int count, float* out) {
  for (int run = 0; run < count; run += kRunSize) *out++ = max_of_run(x + run);
}

// The first of the largest.
int argmax(const float* x, int count) {
  float best = -kInfinity;
  int best_run = 0;
  for (int run = 0; run < count; run += kRunSize) {
    const float value = max_of_run(x + run);
    if (value > best) {
      best = value;
      best_run = run;
    }
  }
  for (int i = best_run; i < best_run + kRunSize; ++i) {
    if (x[i] == best) return i;
  }
  return 0;
}

// Order: element i goes to lane i % 64, ascending; then the chains, then the lanes.
template <class Term>
INLINE float sum_terms(const float* x, int count, const Term& term) {
  Floats sums[kChains];
  UNROLL for (int c = 0; c < kChains; ++c) sums[c] = splat(0);
  for (int i = 0; i < count; i += kChains * kLanes) {
    UNROLL for (int c = 0; c < kChains; ++c) sums[c] = sums[c] + term(load(x + i + c * kLanes));
  }
  return lane(sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3])), 0);
}

bool all_finite(const float* x, int count) {
  return sum_terms(x, count, [](Floats a) { return a - a; }) == 0;
}

// Exact, since a vocabulary has fewer than 2^24 tokens.
int count_at_least(const float* x, int count, float threshold) {
  return int(sum_terms(x, count,
                       [&](Floats a) { return if_less(a, splat(threshold), splat(0), splat(1)); }));
}

float sum_at_least(const float* x, int count, float threshold) {
  return sum_terms(x, count, [&](Floats a) { return if_less(a, splat(threshold), splat(0), a); });
}

void exponentiate(const float* x, int count, float top, float scale, float min_x, float min_out,
                  float* out) {
  for (int i = 0; i < count; i += kLanes) {
    const Floats a = load(x + i);
    const Floats weight = max(exp((a - splat(top)) * splat(scale)), splat(0));  // NaN becomes 0.
    const Floats kept = if_less(weight, splat(min_out), splat(0), weight);
    store(out + i, if_less(a, splat(min_x), splat(0), kept));
  }
}

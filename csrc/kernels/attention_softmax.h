// From the scores of one segment to their weights, in the order that attention.h gives.

constexpr int kExpVectors = kRegisters == 1 ? 4 : 2;

// Integer weights sum to this plus their rounding, so a sum of weighted values fits in 32 bits.
constexpr float kTotalWeight = 131072 - kSegmentSize / 2 - 8;

INLINE float* block_scores(float* scores, unsigned block) {
  return scores + block * kBlockSize % kSegmentSize;
}

// Caps and biases the scores, hides those that the query does not see, and returns each lane's
// maximum.
INLINE Floats finish_scores(const Query& query, const Range& range, float cap, float* scores) {
  const Floats unseen = splat(-kInfinity);
  if (range.begin == range.end) return unseen;
  for (int block = range.begin; cap != 0 && block < range.end; ++block) {
    store(block_scores(scores, block), soft_cap(load(block_scores(scores, block)), cap));
  }
  for (int block = range.begin; query.bias && block < range.end; ++block) {
    float* own = block_scores(scores, block);
    store(own, load(own) + load(query.bias + block * kBlockSize));
  }
  if (const int hidden = query.begin - range.begin * kBlockSize; hidden > 0) {
    float* edge = block_scores(scores, range.begin);
    store(edge, if_less(lane_numbers(), splat(float(hidden)), unseen, load(edge)));
  }
  if (const int seen = query.end - (range.end - 1) * kBlockSize; seen < kBlockSize) {
    float* edge = block_scores(scores, range.end - 1);
    store(edge, if_less(lane_numbers(), splat(float(seen)), load(edge), unseen));
  }
  Floats top = unseen;
  in_pieces<4>(range.begin, range.end, [&]<int kCount>(int block) {
    const float* piece = block_scores(scores, block);
    Floats best = load(piece);
    UNROLL for (int i = 1; i < kCount; ++i) best = max(load(piece + i * kLanes), best);
    top = max(best, top);
  });
  return top;
}

// Lane by lane: the sum of the weights, and the sum and maximum of those times the values' scales.
struct WeightSums {
  Floats total, scaled_total, scaled_top;
};

// `exp_each` with no more precision than 15-bit weights can use: the relative error is under 5e-6.
// It gives exactly 0 from -88 down, and NaN passes through. Needs x <= 0.
template <int kCount>
INLINE void rough_exp_each(Floats (&x)[kCount]) {
  constexpr float kLog2E = 1.44269504f;
  Floats shifted[kCount], p[kCount];
  UNROLL for (int i = 0; i < kCount; ++i) {
    x[i] = max(splat(-88), x[i]);
    shifted[i] = fma(x[i], splat(kLog2E), splat(kRounder + 127));
    x[i] = fma(x[i], splat(kLog2E), splat(kRounder + 127) - shifted[i]);
    p[i] = splat(kRoughPower[0]);
  }
  UNROLL for (int term = 1; term < 5; ++term) {
    UNROLL for (int i = 0; i < kCount; ++i) p[i] = fma(p[i], x[i], splat(kRoughPower[term]));
  }
  UNROLL for (int i = 0; i < kCount; ++i) x[i] = p[i] * from_bits(bits_of(shifted[i]) << 23);
}

// Where no query sees, another group's bytes could read as NaN or infinity.
INLINE void load_value_scales(const AttentionTask& task, int query, int begin, int end, float* to) {
  for (int block = begin; block < end; ++block) {
    const Floats scales = scales_of(values_of(task, query, block), task.head_size);
    store(block_scores(to, block), clamp(scales, 0, __FLT_MAX__));
  }
}

// Replaces the scores with their weights, times the values' scales. One loop for both would run
// out of registers.
NOINLINE void weigh_scores(int num_blocks, float top, float* scores, const float* value_scales,
                           WeightSums& out) {
  in_pieces<kExpVectors>(0, num_blocks, [&]<int kCount>(int block) {
    float* piece = scores + block * kLanes;
    Floats weights[kCount];
    UNROLL for (int i = 0; i < kCount; ++i) weights[i] = load(piece + i * kLanes) - splat(top);
    rough_exp_each(weights);
    UNROLL for (int i = 0; i < kCount; ++i) store(piece + i * kLanes, weights[i]);
  });
  WeightSums sums{splat(0), splat(0), splat(1e-30f)};
  for (int at = 0; at < num_blocks * kLanes; at += kLanes) {
    const Floats weights = load(scores + at), scaled = weights * load(value_scales + at);
    store(scores + at, scaled);
    sums = {sums.total + weights, sums.scaled_total + scaled, max(scaled, sums.scaled_top)};
  }
  out = sums;
}

// Weighs the scores of some queries, which the scratch holds from `row` on, and finds their maxima,
// totals and the scales at which to round. It goes stage by stage: one query's stages form a chain
// too long for the CPU to overlap.
INLINE void weigh_tile(const AttentionTask& task, const Range* ranges, int first, int count,
                       int row, AttentionScratch& scratch) {
  Partial* out = scratch.segment + row;
  const Range* own = ranges + first;
  Floats tops[kMaxTileHeight];
  WeightSums sums[kMaxTileHeight];
  for (int i = 0; i < count; ++i)
    tops[i] =
        finish_scores(task.queries[first + i], own[i], task.soft_cap, scratch.scores[row + i]);
  for (int i = 0; i < count; ++i) out[i].max = lane(max_of_lanes(tops[i]), 0);
  for (int i = 0; i < count; ++i) {
    const auto [begin, end, shared] = own[i];
    // The previous query of the segment has usually loaded the same.
    if (first + i == 0 || begin < own[i - 1].begin || end > smaller(own[i - 1].end, shared)) {
      load_value_scales(task, first + i, begin, end, scratch.value_scales);
    }
    weigh_scores(end - begin, out[i].max, block_scores(scratch.scores[row + i], begin),
                 block_scores(scratch.value_scales, begin), sums[i]);
  }
  for (int i = 0; i < count; ++i) {
    out[i].total = lane(sum_of_lanes(sums[i].total), 0);
    scratch.weight_scales[row + i] =
        lane(max(sum_of_lanes(sums[i].scaled_total) * splat(1 / kTotalWeight),
                 max_of_lanes(sums[i].scaled_top) * splat(1 / kLargestShort)),
             0);
  }
}

// Paged attention for the queries of one KV head.
//
// Order, for one query: within a segment, each score is a chain over the head's dimensions,
// weights are exp(score - the segment's exact maximum), and each output is a chain over
// positions. Segments are then folded in ascending order. Queries that see the same blocks
// share the loads and nothing else, so neither they nor the chunking can change a bit.
// A position that a query does not see is skipped, never multiplied by zero.

template <int kRows>
constexpr int kAttentionVectors = kRows <= kTwoPanelHeight / 2 ? 4
                                  : kRows <= kTwoPanelHeight   ? 2
                                                               : 1;

constexpr int kExpVectors = kRegisters == 1 ? 4 : 2;

// Calls body<width>(first) over 0 to count, in the widest pieces that fit.
template <int kWidest, class Body>
INLINE void in_pieces(int first, int count, const Body& body) {
  for (; first + kWidest <= count; first += kWidest) body.template operator()<kWidest>(first);
  if constexpr (kWidest > 1) in_pieces<kWidest / 2>(first, count, body);
}

INLINE const uint16_t* keys_of(const AttentionTask& task, const Query& query, int block) {
  return task.cache + query.blocks[block] * task.block_stride;
}

// Blocks are scattered, so the CPU cannot guess them. Within a block, keys are followed by their
// values, and those by the keys of the next head, which is the next task.
INLINE void fetch_what_follows(const uint16_t* current, size_t head_size) {
  prefetch(uintptr_t(current) + kBlockSize * head_size * sizeof(uint16_t));
}

template <int kRows, int kBlocks>
NOINLINE void score_blocks(const AttentionTask& task, int first, int block,
                           AttentionScratch& scratch) {
  const Query& query = task.queries[first];
  const int last_block = (query.end - 1) / kBlockSize;
  const uint16_t *keys[kBlocks], *next_keys[kBlocks];
  Floats sums[kRows][kBlocks];
  UNROLL for (int b = 0; b < kBlocks; ++b) {
    keys[b] = keys_of(task, query, block + b);
    next_keys[b] = keys_of(task, query, smaller(block + kBlocks + b, last_block));
    UNROLL for (int r = 0; r < kRows; ++r) sums[r][b] = splat(0);
  }
  const size_t head_size = task.head_size;
  const float* q = scratch.q[0][first];
  for (size_t d = 0; d < head_size; q += (kMaxQueries - 1) * kLanes) {
    KEEP_LOOP for (const size_t stop = d + kLanes; d < stop; d += 2, q += 2) {
      UNROLL for (int b = 0; b < kBlocks; ++b) {
        fetch_what_follows(keys[b] + d * kBlockSize, head_size);
        __builtin_prefetch(next_keys[b] + d * kBlockSize);
      }
      UNROLL for (int i = 0; i < 2; ++i) {
        Floats key[kBlocks];
        UNROLL for (int b = 0; b < kBlocks; ++b) key[b] =
            load_halves(keys[b] + (d + i) * kBlockSize);
        add_outer_product(sums, q + i, kLanes, key);
      }
    }
  }
  const int column = block * kBlockSize % kSegmentSize;
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int b = 0; b < kBlocks; ++b) {
      store(scratch.scores[first % kFloatTileHeight + r] + column + b * kBlockSize, sums[r][b]);
    }
  }
}

// Continues the chains of kVectors * 16 output dimensions over positions `begin` to `end - 1`.
template <int kRows, int kVectors>
NOINLINE void weigh_values(const AttentionTask& task, int first, int dimension, int begin, int end,
                           AttentionScratch& scratch) {
  Partial* out = scratch.segment + first;
  Floats sums[kRows][kVectors];
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] =
        load(out[r].sums + dimension + v * kLanes);
  }
  const size_t head_size = task.head_size;
  const float* weights = scratch.scores[first % kFloatTileHeight] + begin % kSegmentSize;
  for (unsigned position = begin; position < unsigned(end);) {
    const unsigned slot = position % kBlockSize, count = smaller(kBlockSize - slot, end - position);
    const size_t offset = (kBlockSize + slot) * head_size + dimension;
    const uint16_t* values = keys_of(task, task.queries[first], position / kBlockSize) + offset;
    position += count;
    const int next_block = smaller(position, end - 1) / kBlockSize;
    const ptrdiff_t to_next = keys_of(task, task.queries[first], next_block) + offset - values;
    KEEP_LOOP for (const float* stop = weights + count; weights < stop; ++weights) {
      Floats value[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        if (v % 2 == 0) {
          fetch_what_follows(values + v * kLanes, head_size);
          __builtin_prefetch(values + to_next + v * kLanes);
        }
        value[v] = load_halves(values + v * kLanes);
      }
      values += head_size;
      add_outer_product(sums, weights, kSegmentSize + kLanes, value);
    }
  }
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int v = 0; v < kVectors; ++v)
        store(out[r].sums + dimension + v * kLanes, sums[r][v]);
  }
}

// What a query sees of one segment, in positions or in blocks.
struct Range {
  int begin, end, shared;
};

// Covers each query's range from `from` on, in order, by spans that neighbours have in common.
template <class Visit>
void visit_from(const Range* ranges, int first, int last, int from, const Visit& visit) {
  while (first < last) {
    int next = first + 1, to = ranges[first].end;
    if (to > from) {
      for (; next < last && smaller(ranges[next].end, ranges[next].shared) > from; ++next) {
        to = smaller(to, smaller(ranges[next].end, ranges[next].shared));
      }
      visit(first, next - first, from, to);
      visit_from(ranges, first, next, to, visit);
    }
    first = next;
  }
}

// Calls visit(first query, count, begin, end) until every range is covered.
template <class Visit>
INLINE void visit_spans(const Range* ranges, int first, int last, const Visit& visit) {
  int from = 0;
  for (int i = first; i < last; ++i) from = larger(from, ranges[i].begin);
  // Under a sliding window, some start before the others. A row's heads still go together.
  for (int i = first, next; i < last; i = next) {
    const int begin = ranges[i].begin, end = smaller(ranges[i].end, from);
    for (next = i + 1; next < last; ++next) {
      const Range& other = ranges[next];
      if (other.begin != begin || smaller(other.end, from) != end || other.shared < end) break;
    }
    if (begin < end) visit(i, next - i, begin, end);
  }
  visit_from(ranges, first, last, from, visit);
}

// The vectors of a query's scores that hold its range.
INLINE int first_vector(const Range& range) {
  return unsigned(range.begin) % kSegmentSize / kLanes;
}
INLINE int end_vector(const Range& range) {
  return (unsigned(range.begin) % kSegmentSize + (range.end - range.begin) + kLanes - 1) / kLanes;
}

// Caps the scores, hides those outside the range, and returns each lane's maximum.
INLINE Floats finish_scores(const Range& range, float cap, float* scores) {
  const int first = first_vector(range), end = end_vector(range);
  const Floats unseen = splat(-kInfinity);
  if (cap != 0) {
    for (int v = first; v < end; ++v)
      store(scores + v * kLanes, soft_cap(load(scores + v * kLanes), cap));
  }
  if (const int hidden = range.begin % kLanes) {
    float* edge = scores + first * kLanes;
    store(edge, if_less(lane_numbers(), splat(float(hidden)), unseen, load(edge)));
  }
  if (const int seen = range.end % kLanes) {
    float* edge = scores + (end - 1) * kLanes;
    store(edge, if_less(lane_numbers(), splat(float(seen)), load(edge), unseen));
  }
  Floats top = unseen;
  in_pieces<4>(first, end, [&]<int kCount>(int v) {
    Floats piece = load(scores + v * kLanes);
    UNROLL for (int i = 1; i < kCount; ++i) piece = max(load(scores + (v + i) * kLanes), piece);
    top = max(piece, top);
  });
  return top;
}

// Turns scores into weights, and returns each lane's total.
INLINE Floats weigh_scores(const Range& range, Floats top, float* scores) {
  Floats total = splat(0);
  in_pieces<kExpVectors>(first_vector(range), end_vector(range), [&]<int kCount>(int v) {
    Floats weights[kCount];
    UNROLL for (int i = 0; i < kCount; ++i) weights[i] = load(scores + (v + i) * kLanes) - top;
    exp_each(weights);
    UNROLL for (int i = 0; i < kCount; ++i) {
      store(scores + (v + i) * kLanes, weights[i]);
      total = total + weights[i];
    }
  });
  return total;
}

// Stage by stage over the tile: one query's stages form a chain too long for the CPU to overlap.
INLINE void soften(const AttentionTask& task, const Range* ranges, int first, int count,
                   AttentionScratch& scratch) {
  Floats lanes[kFloatTileHeight];
  Partial* out = scratch.segment + first;
  for (int i = 0; i < count; ++i)
    lanes[i] = finish_scores(ranges[first + i], task.soft_cap, scratch.scores[i]);
  for (int i = 0; i < count; ++i) out[i].max = lane(max_of_lanes(lanes[i]), 0);
  for (int i = 0; i < count; ++i)
    lanes[i] = weigh_scores(ranges[first + i], splat(out[i].max), scratch.scores[i]);
  for (int i = 0; i < count; ++i) {
    out[i].total = lane(sum_of_lanes(lanes[i]), 0);
    for (int d = 0; d < task.head_size; d += kLanes) store(out[i].sums + d, splat(0));
  }
}

// Fills scratch.segment from scratch.q.
void compute_segment(const AttentionTask& task, int segment, AttentionScratch& scratch) {
  const int count = task.num_queries, start = segment * kSegmentSize, stop = start + kSegmentSize;
  Range positions[kMaxQueries], blocks[kMaxQueries];
  for (int i = 0; i < count; ++i) {
    const Query& query = task.queries[i];
    int begin = larger(query.begin, start), end = smaller(query.end, stop);
    if (begin >= end) begin = end = start;
    positions[i] = {begin, end, query.shared};
    blocks[i] = {begin / kBlockSize, (end + kBlockSize - 1) / kBlockSize,
                 query.shared / kBlockSize};
  }
  const auto score = [&](int first, int rows, int begin, int end) {
    with_constant<kFloatTileHeight>(rows, [&]<int kRows>() {
      in_pieces<kAttentionVectors<kRows>>(begin, end, [&]<int kBlocks>(int block) {
        score_blocks<kRows, kBlocks>(task, first, block, scratch);
      });
    });
  };
  const auto weigh = [&](int first, int rows, int begin, int end) {
    with_constant<kFloatTileHeight>(rows, [&]<int kRows>() {
      in_pieces<kAttentionVectors<kRows>>(
          0, task.head_size / kLanes, [&]<int kVectors>(int vector) {
            weigh_values<kRows, kVectors>(task, first, vector * kLanes, begin, end, scratch);
          });
    });
  };
  for (int first = 0; first < count; first += kFloatTileHeight) {
    const int last = smaller(first + kFloatTileHeight, count);
    visit_spans(blocks, first, last, score);
    soften(task, positions, first, last - first, scratch);
    visit_spans(positions, first, last, weigh);
  }
}

INLINE void load_queries(const AttentionTask& task, AttentionScratch& scratch) {
  for (int i = 0; i < task.num_queries; ++i) {
    for (int d = 0; d < task.head_size; d += kLanes) {
      store(scratch.q[d / kLanes][i], load(task.queries[i].q + d) * splat(task.scale));
    }
  }
}

INLINE void copy_partial(const Partial& from, int head_size, Partial& to) {
  for (int d = 0; d < head_size; d += kLanes) store(to.sums + d, load(from.sums + d));
  to.max = from.max;
  to.total = from.total;
}

// A total of zero marks a partial result that covers no position.
INLINE void fold(const Partial& next, int head_size, Partial& folded) {
  if (next.total == 0) return;
  if (folded.total == 0) return copy_partial(next, head_size, folded);
  const Floats top = max(splat(folded.max), splat(next.max));
  const Floats old_weight = exp(splat(folded.max) - top), new_weight = exp(splat(next.max) - top);
  for (int d = 0; d < head_size; d += kLanes) {
    store(folded.sums + d,
          fma(load(next.sums + d), new_weight, load(folded.sums + d) * old_weight));
  }
  folded.max = lane(top, 0);
  folded.total = lane(fma(splat(next.total), new_weight, splat(folded.total) * old_weight), 0);
}

INLINE void normalize(const Partial& folded, int head_size, float* out) {
  const Floats inverse = splat(1 / folded.total);
  for (int d = 0; d < head_size; d += kLanes) store(out + d, load(folded.sums + d) * inverse);
}

void attend(const AttentionTask& task, AttentionScratch& scratch) {
  load_queries(task, scratch);
  int begin = task.queries[0].begin, end = 0;
  for (int i = 0; i < task.num_queries; ++i) {
    begin = smaller(begin, task.queries[i].begin);
    end = larger(end, task.queries[i].end);
    scratch.folded[i].total = 0;
  }
  for (int segment = begin / kSegmentSize; segment * kSegmentSize < end; ++segment) {
    compute_segment(task, segment, scratch);
    for (int i = 0; i < task.num_queries; ++i) {
      fold(scratch.segment[i], task.head_size, scratch.folded[i]);
    }
  }
  for (int i = 0; i < task.num_queries; ++i) {
    normalize(scratch.folded[i], task.head_size, task.queries[i].out);
  }
}

void attend_segment(const AttentionTask& task, int segment, AttentionScratch& scratch, Partial* out,
                    size_t out_stride) {
  load_queries(task, scratch);
  compute_segment(task, segment, scratch);
  for (int i = 0; i < task.num_queries; ++i) {
    copy_partial(scratch.segment[i], task.head_size, out[i * out_stride]);
  }
}

void fold_segments(const Partial* segments, int count, int head_size, float* out) {
  Partial folded{};
  for (int i = 0; i < count; ++i) fold(segments[i], head_size, folded);
  normalize(folded, head_size, out);
}

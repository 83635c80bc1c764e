// Paged flash attention for the queries of one KV head.
//
// Order, for one query: within a segment, a weight is exp(score - the segment's exact maximum).
// Position p adds its weight to lane p % 16 of the total, ascending. The weights, times their
// values' scales, are rounded to int16 at a scale of this query and segment alone. Segments are
// then folded in ascending order, after the sink if there is one. A position that the query does
// not see has the integer weight zero, so what a block held before cannot matter.

// Fills scratch.segment for one tile of queries.
void attend_tile(const AttentionTask& task, const Range* ranges, int first, int count,
                 AttentionScratch& scratch) {
  visit_spans(ranges, first, first + count, [&](int query, int rows, int begin, int end) {
    with_constant<kQueryTileHeight>(rows, [&]<int kRows>() {
      in_pieces<kAttentionVectors<kRows>>(begin, end, [&]<int kBlocks>(int block) {
        score_blocks<kRows, kBlocks>(task, query, block, scratch);
      });
    });
  });

  Partial* out = scratch.segment;
  const Range* own = ranges + first;
  const float* scales = scratch.weight_scales;
  weigh_tile(task, ranges, first, count, 0, scratch);
  for (int i = 0; i < count; ++i) {
    const unsigned column = unsigned(own[i].begin) * kBlockSize % kSegmentSize;
    store_shorts(scratch.weights[i] + column, scratch.scores[i] + column,
                 (own[i].end - own[i].begin) * kBlockSize, scales[i]);
    KEEP_LOOP for (int d = 0; d < task.head_size; d += kLanes) {
      store(reinterpret_cast<uint8_t*>(scratch.sums[i] + d), splat_word(0));
      forget_memory();  // Or this becomes a call of memset.
    }
  }

  visit_spans(ranges, first, first + count, [&](int query, int rows, int begin, int end) {
    with_constant<kQueryTileHeight>(rows, [&]<int kRows>() {
      in_pieces<kAttentionVectors<kRows>>(
          0, task.head_size / kLanes, [&]<int kVectors>(int vector) {
            weigh_values<kRows, kVectors>(task, query, vector, begin, end, scratch);
          });
    });
  });
  for (int i = 0; i < count; ++i) {
    for (int d = 0; d < task.head_size; d += kLanes) {
      const Words sum = load_words(reinterpret_cast<const uint8_t*>(scratch.sums[i] + d));
      store(out[i].sums + d, from_signed(sum) * splat(scales[i]));
    }
  }
}

// Calls use(query, its partial result over the segment) for each query.
template <class Use>
INLINE void compute_segment(const AttentionTask& task, int segment, AttentionScratch& scratch,
                            const Use& use) {
  const int start = segment * kSegmentSize, stop = start + kSegmentSize;
  Range ranges[kMaxQueries];
  for (int i = 0; i < task.num_queries; ++i) {
    const Query& query = task.queries[i];
    int begin = larger(query.begin, start), end = smaller(query.end, stop);
    if (begin >= end) begin = end = start;
    ranges[i] = {begin / kBlockSize, (end + kBlockSize - 1) / kBlockSize,
                 query.shared / kBlockSize};
  }
  if constexpr (kPairsProducts) {
    if (can_pair(ranges, task.num_queries)) {
      attend_paired(task, ranges, scratch);
      for (int i = 0; i < task.num_queries; ++i) use(i, scratch.segment[i]);
      return;
    }
  }
  for (int first = 0; first < task.num_queries; first += kQueryTileHeight) {
    const int count = smaller(kQueryTileHeight, task.num_queries - first);
    attend_tile(task, ranges, first, count, scratch);
    for (int i = 0; i < count; ++i) use(first + i, scratch.segment[i]);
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
  // The higher of the two has the weight 1.
  const Floats old_max = splat(folded.max), new_max = splat(next.max), top = max(old_max, new_max);
  const Floats lower = exp(min(old_max, new_max) - top);
  const Floats old_weight = if_less(old_max, new_max, lower, splat(1));
  const Floats new_weight = if_less(old_max, new_max, splat(1), lower);
  for (int d = 0; d < head_size; d += kLanes) {
    store(folded.sums + d,
          fma(load(next.sums + d), new_weight, load(folded.sums + d) * old_weight));
  }
  folded.max = lane(top, 0);
  folded.total = lane(fma(splat(next.total), new_weight, splat(folded.total) * old_weight), 0);
}

// A sink counts as one position whose value is zero.
INLINE void start_fold(const Query& query, int head_size, Partial& folded) {
  folded.total = query.sink ? 1 : 0;
  if (!query.sink) return;
  folded.max = *query.sink;
  for (int d = 0; d < head_size; d += kLanes) store(folded.sums + d, splat(0));
}

INLINE void normalize(const Partial& folded, int head_size, float* out) {
  mix_head(folded.sums, head_size, out, 1 / (kLanes * folded.total));
}

void attend(const AttentionTask& task, AttentionScratch& scratch) {
  load_queries(task, scratch);
  scratch.is_one_segment = false;
  int begin = task.queries[0].begin, end = 0;
  for (int i = 0; i < task.num_queries; ++i) {
    begin = smaller(begin, task.queries[i].begin);
    end = larger(end, task.queries[i].end);
    start_fold(task.queries[i], task.head_size, scratch.folded[i]);
  }
  for (int segment = begin / kSegmentSize; segment * kSegmentSize < end; ++segment) {
    compute_segment(task, segment, scratch, [&](int query, const Partial& partial) {
      fold(partial, task.head_size, scratch.folded[query]);
    });
  }
  for (int i = 0; i < task.num_queries; ++i) {
    normalize(scratch.folded[i], task.head_size, task.queries[i].out);
  }
}

void attend_segment(const AttentionTask& task, int segment, AttentionScratch& scratch, Partial* out,
                    size_t out_stride) {
  load_queries(task, scratch);
  scratch.is_one_segment = true;
  compute_segment(task, segment, scratch, [&](int query, const Partial& partial) {
    copy_partial(partial, task.head_size, out[query * out_stride]);
  });
}

void fold_segments(const Partial* segments, int count, int head_size, const Query& query) {
  Partial folded;
  folded.max = 0;
  start_fold(query, head_size, folded);
  for (int i = 0; i < count; ++i) fold(segments[i], head_size, folded);
  normalize(folded, head_size, query.out);
}

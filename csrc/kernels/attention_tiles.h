// The two integer products of attention, for a tile of queries. Their sums are exact, so neither
// the order of the blocks nor the other queries of a tile can change a bit.

template <int kRows>
constexpr int kAttentionVectors = kRows <= kTwoPanelHeight / 2 ? 4
                                  : kRows <= kTwoPanelHeight   ? 2
                                                               : 1;

// Lays a block of a latent out as values, once for all the queries that share it.
// Both layouts are made of squares of two positions by two dimensions.
NOINLINE void turn_to_values(const AttentionTask& task, int query, int block,
                             AttentionScratch& scratch) {
  using Squares = int16_t __attribute__((vector_size(16)));  // Two of them.
  const unsigned slot = unsigned(block) % kSegmentBlocks;
  const uint8_t* keys = keys_of(task, query, block);
  uint8_t* const values = scratch.values[slot];
  if (scratch.sources[slot] == keys) return;
  scratch.sources[slot] = keys;
  const size_t row_bytes = task.head_size * sizeof(uint32_t);
  for (size_t at = 0; at < row_bytes; at += sizeof(Squares), keys += 2 * sizeof(Words)) {
    UNROLL for (int row = 0; row < kBlockSize / 2; row += 2) {
      const uint8_t* from = keys + row * sizeof(Squares) / 2;
      const Squares a = read<Squares>(from), b = read<Squares>(from + sizeof(Words));
      const Squares x = {a[0], a[2], a[1], a[3], a[4], a[6], a[5], a[7]};
      const Squares y = {b[0], b[2], b[1], b[3], b[4], b[6], b[5], b[7]};
      using Halves = uint64_t __attribute__((vector_size(16)));
      write(values + row * row_bytes + at, Halves{Halves(x)[0], Halves(y)[0]});
      write(values + (row + 1) * row_bytes + at, Halves{Halves(x)[1], Halves(y)[1]});
    }
  }
}

INLINE const uint8_t* laid_out_values(const AttentionTask& task, int query, unsigned block,
                                      const AttentionScratch& scratch) {
  return task.rotated_size ? scratch.values[block % kSegmentBlocks] : values_of(task, query, block);
}

// Blocks are scattered, so the CPU cannot guess them. This fetches the same place in the next
// block's keys, and in this one's values.
INLINE void fetch_ahead(const uint8_t* current, const uint8_t* next, size_t to_values) {
  prefetch(uintptr_t(current) + to_values);
  __builtin_prefetch(next);
}

// Order: the score of a latent's rotated part is added to that of the rest.
template <int kRows, int kBlocks>
NOINLINE void score_part(const AttentionTask& task, int first, int block, bool is_rotated,
                         AttentionScratch& scratch) {
  const int last_block = (task.queries[first].end - 1) / kBlockSize;
  const size_t head_size = is_rotated ? task.rotated_size : task.head_size;
  const size_t offset = is_rotated ? half_bytes(task.head_size) : 0, ahead = values_offset(task);
  const uint8_t *keys[kBlocks], *next_keys[kBlocks];
  Words sums[kRows][kBlocks];
  UNROLL for (int b = 0; b < kBlocks; ++b) {
    keys[b] = keys_of(task, first, block + b) + offset;
    next_keys[b] = keys_of(task, first, smaller(block + kBlocks + b, last_block)) + offset;
    fetch_ahead(keys[b] + code_bytes(head_size), next_keys[b] + code_bytes(head_size), ahead);
    UNROLL for (int r = 0; r < kRows; ++r) sums[r][b] = splat_word(0);
  }
  const int16_t* q = scratch.q[first] + (is_rotated ? kMaxHeadSize : 0);
  const size_t size = code_bytes(head_size);
  KEEP_LOOP for (size_t at = 0; at < size; at += sizeof(Words), q += 2) {
    Words key[kBlocks];
    UNROLL for (int b = 0; b < kBlocks; ++b) {
      fetch_ahead(keys[b] + at, next_keys[b] + at, ahead);
      key[b] = load_words(keys[b] + at);
    }
    add_dots<Dot::kShorts>(sums, q, sizeof(scratch.q[0]), key);
  }
  float* scores =
      scratch.scores[first % kQueryTileHeight] + unsigned(block) * kBlockSize % kSegmentSize;
  const float* q_scales = (is_rotated ? scratch.rotated_scales : scratch.q_scales) + first;
  UNROLL for (int b = 0; b < kBlocks; ++b) {
    const Floats key_scales = scales_of(keys[b], head_size);
    UNROLL for (int r = 0; r < kRows; ++r) {
      float* to = scores + r * kScoreStride + b * kBlockSize;
      const Floats score = from_signed(sums[r][b]) * key_scales * splat(q_scales[r]);
      store(to, is_rotated ? load(to) + score : score);
    }
  }
}

template <int kRows, int kBlocks>
INLINE void score_blocks(const AttentionTask& task, int first, int block,
                         AttentionScratch& scratch) {
  score_part<kRows, kBlocks>(task, first, block, false, scratch);
  if (task.rotated_size) score_part<kRows, kBlocks>(task, first, block, true, scratch);
}

// The keys to fetch while this block's values are weighed: those of the next segment, or else those
// of the next head, which is the next task.
INLINE uintptr_t upcoming_keys(const AttentionTask& task, int query, int block,
                               bool is_one_segment) {
  const int first = unsigned(task.queries[query].begin) / kBlockSize;
  const int end = unsigned(task.queries[query].end - 1) / kBlockSize + 1;
  if (!is_one_segment && end - first > kSegmentBlocks) {
    block += kSegmentBlocks;
    if (block < end) return uintptr_t(keys_of(task, query, block));
    block -= end - first;
  }
  return uintptr_t(keys_of(task, query, block)) + 2 * values_offset(task);
}

// Adds the blocks from `begin` to `end - 1` to kVectors * 16 output dimensions.
template <int kRows, int kVectors>
NOINLINE void weigh_values(const AttentionTask& task, int first, int vector, int begin, int end,
                           AttentionScratch& scratch) {
  const size_t head_size = task.head_size, offset = vector * sizeof(Words);
  for (int block = begin; task.rotated_size && vector == 0 && block < end; ++block) {
    turn_to_values(task, first, block, scratch);
  }
  const auto start_of = [&](int block) { return laid_out_values(task, first, block, scratch); };
  uint8_t* out = reinterpret_cast<uint8_t*>(scratch.sums[first % kQueryTileHeight]) + offset;
  Words sums[kRows][kVectors];
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] =
        load_words(out + r * sizeof(scratch.sums[0]) + v * sizeof(Words));
  }
  const int16_t* weights =
      scratch.weights[first % kQueryTileHeight] + unsigned(begin) * kBlockSize % kSegmentSize;
  for (int block = begin; block < end; ++block) {
    const uint8_t* values = start_of(block) + offset;
    const uint8_t* next = start_of(smaller(block + 1, end - 1)) + offset;
    // The values are read across their lines, but memory is faster in order.
    uintptr_t ahead =
        upcoming_keys(task, first, block, scratch.is_one_segment) + offset * kBlockSize / 2;
    if (vector == 0) prefetch(ahead + code_bytes(head_size));
    KEEP_LOOP for (const int16_t* stop = weights + kBlockSize; weights < stop; weights += 2) {
      Words value[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        prefetch(ahead + v * sizeof(Words));
        __builtin_prefetch(next + v * sizeof(Words));
        value[v] = load_words(values + v * sizeof(Words));
      }
      add_dots<Dot::kShorts>(sums, weights, sizeof(scratch.weights[0]), value);
      values += head_size * sizeof(uint32_t);
      next += head_size * sizeof(uint32_t);
      ahead += kVectors * sizeof(Words);
    }
  }
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int v = 0; v < kVectors; ++v)
        store(out + r * sizeof(scratch.sums[0]) + v * sizeof(Words), sums[r][v]);
  }
}

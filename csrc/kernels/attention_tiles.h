// The KV cache's layout, and the two integer products of attention. Their sums are exact, so
// neither the order of the blocks nor the other queries of a tile can change a bit.

constexpr float kHeadLength = 46300;  // Of a query and of a key: the product fits in 32 bits.

template <int kRows>
constexpr int kAttentionVectors = kRows <= kTwoPanelHeight / 2 ? 4
                                  : kRows <= kTwoPanelHeight   ? 2
                                                               : 1;

INLINE size_t code_bytes(size_t head_size) { return kBlockSize * head_size * sizeof(int16_t); }
INLINE size_t half_bytes(size_t head_size) { return code_bytes(head_size) + kCacheScaleBytes; }

INLINE const uint8_t* keys_of(const AttentionTask& task, int query, int block) {
  return task.cache + task.queries[query].blocks[block] * task.block_stride;
}
INLINE const uint8_t* values_of(const AttentionTask& task, int query, int block) {
  return keys_of(task, query, block) + half_bytes(task.head_size);
}
INLINE Floats scales_of(const uint8_t* half, size_t head_size) {
  return from_bits(load_words(half + code_bytes(head_size)));
}

void cache_head(const float* key, const float* value, int head_size, uint8_t* keys, int slot) {
  uint8_t* values = keys + half_bytes(head_size);
  float key_scale = short_scale(key, head_size, kHeadLength);
  float value_scale = short_scale(value, head_size, kInfinity);
  // An overflow is recorded in the key alone, since attention clamps the scales of values.
  key_scale += nan_unless_finite(value_scale);
  if (key_scale != key_scale) value_scale = 1;
  int16_t codes[kMaxHeadSize];
  store_shorts(codes, key, head_size, key_scale);
  for (int d = 0; d < head_size; d += 2)
    write(keys + (d * kBlockSize + 2 * slot) * 2, read<uint32_t>(codes + d));
  store_shorts(codes, value, head_size, value_scale);
  for (int d = 0; d < head_size; ++d)
    write(values + ((slot / 2 * head_size + d) * 2 + slot % 2) * 2, codes[d]);
  write(keys + code_bytes(head_size) + slot * sizeof(float), key_scale);
  write(values + code_bytes(head_size) + slot * sizeof(float), value_scale);
}

// Blocks are scattered, so the CPU cannot guess them. This fetches the same place in the next
// block, and in what follows within this one: keys are followed by their values, and those by
// the keys of the next head, which is the next task.
INLINE void fetch_ahead(const uint8_t* current, const uint8_t* next, size_t head_size) {
  prefetch(uintptr_t(current) + half_bytes(head_size));
  __builtin_prefetch(next);
}

template <int kRows, int kBlocks>
NOINLINE void score_blocks(const AttentionTask& task, int first, int block,
                           AttentionScratch& scratch) {
  const int last_block = (task.queries[first].end - 1) / kBlockSize;
  const size_t head_size = task.head_size;
  const uint8_t *keys[kBlocks], *next_keys[kBlocks];
  Words sums[kRows][kBlocks];
  UNROLL for (int b = 0; b < kBlocks; ++b) {
    keys[b] = keys_of(task, first, block + b);
    next_keys[b] = keys_of(task, first, smaller(block + kBlocks + b, last_block));
    fetch_ahead(keys[b] + code_bytes(head_size), next_keys[b] + code_bytes(head_size), head_size);
    UNROLL for (int r = 0; r < kRows; ++r) sums[r][b] = splat_word(0);
  }
  const int16_t* q = scratch.q[first];
  const size_t size = code_bytes(head_size);
  KEEP_LOOP for (size_t at = 0; at < size; at += sizeof(Words), q += 2) {
    Words key[kBlocks];
    UNROLL for (int b = 0; b < kBlocks; ++b) {
      fetch_ahead(keys[b] + at, next_keys[b] + at, head_size);
      key[b] = load_words(keys[b] + at);
    }
    add_dots<Dot::kShorts>(sums, q, sizeof(scratch.q[0]), key);
  }
  float* scores =
      scratch.scores[first % kQueryTileHeight] + unsigned(block) * kBlockSize % kSegmentSize;
  UNROLL for (int b = 0; b < kBlocks; ++b) {
    const Floats key_scales = scales_of(keys[b], head_size);
    UNROLL for (int r = 0; r < kRows; ++r) {
      store(scores + r * kScoreStride + b * kBlockSize,
            from_signed(sums[r][b]) * key_scales * splat(scratch.q_scales[first + r]));
    }
  }
}

// Adds the blocks from `begin` to `end - 1` to kVectors * 16 output dimensions.
template <int kRows, int kVectors>
NOINLINE void weigh_values(const AttentionTask& task, int first, int vector, int begin, int end,
                           AttentionScratch& scratch) {
  const size_t head_size = task.head_size, offset = vector * sizeof(Words);
  uint8_t* out = reinterpret_cast<uint8_t*>(scratch.sums[first % kQueryTileHeight]) + offset;
  Words sums[kRows][kVectors];
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] =
        load_words(out + r * sizeof(scratch.sums[0]) + v * sizeof(Words));
  }
  const int16_t* weights =
      scratch.weights[first % kQueryTileHeight] + unsigned(begin) * kBlockSize % kSegmentSize;
  for (int block = begin; block < end; ++block) {
    const uint8_t* values = values_of(task, first, block) + offset;
    const uint8_t* next = values_of(task, first, smaller(block + 1, end - 1)) + offset;
    KEEP_LOOP for (const int16_t* stop = weights + kBlockSize; weights < stop; weights += 2) {
      Words value[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        fetch_ahead(values + v * sizeof(Words), next + v * sizeof(Words), head_size);
        value[v] = load_words(values + v * sizeof(Words));
      }
      add_dots<Dot::kShorts>(sums, weights, sizeof(scratch.weights[0]), value);
      values += head_size * sizeof(uint32_t);
      next += head_size * sizeof(uint32_t);
    }
  }
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int v = 0; v < kVectors; ++v)
        store(out + r * sizeof(scratch.sums[0]) + v * sizeof(Words), sums[r][v]);
  }
}

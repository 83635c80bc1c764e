// One segment of attention for many queries that read the same blocks, as in a prompt. It has the
// bits of attention_tiles.h, and pairs the products as matmul_paired.h does.
//
// All the queries pass a block of keys, or a strip of values, while it is in the first-level cache.
// Meanwhile the next keys or values arrive from memory, a little with each tile.

constexpr int kLeastPairedQueries = 16, kLeastPairedBlocks = 5;
constexpr int kBlockWords = kBlockSize / 2;  // Of one query's weights, or one dimension's values.
// Weights have 15 bits and no sign. Values are lowered by this, so that both add up in 16 bits.
constexpr int16_t kValueOffset = 16384;
static_assert(kMaxQueries % kPairedTileHeight == 0 && kSegmentBlocks % 2 == 0);

// Zen 5 is fastest if some products stay plain (see matmul_mixed.h). Of each four steps, this one
// is not paired.
constexpr bool is_plain_step(int step) { return kMixesProducts && step % 4 == 1; }

// Zeroes the words of the plain steps, where a step has `kStepWords` adjacent words.
template <int kStepWords>
INLINE Words only_paired(Words words) {
  WordRegister mask;
  UNROLL for (int at = 0; at < kRegisterLanes; ++at) mask[at] = is_plain_step(at / kStepWords) - 1;
  EACH_REGISTER(Words, words.r[i] & mask);
}

template <int kVectors>
INLINE void add_step(Words (&sums)[kPairedTileHeight][kVectors], int step, const void* first,
                     const void* second, size_t stride, const Words (&weights)[2][kVectors]) {
  is_plain_step(step) ? add_two_dots<false>(sums, first, second, stride, weights)
                      : add_two_dots<true>(sums, first, second, stride, weights);
}

typedef int16_t SignedShortRegister __attribute__((vector_size(kRegisterBytes)));

// The blocks that any of these queries sees.
INLINE Range union_of(const Range* ranges, int count) {
  Range all{__INT_MAX__, 0, 0};
  for (int i = 0; i < count; ++i) {
    if (ranges[i].begin == ranges[i].end) continue;
    all = {smaller(all.begin, ranges[i].begin), larger(all.end, ranges[i].end), 0};
  }
  return all.end ? all : Range{};
}

INLINE bool can_pair(const Range* ranges, int count) {
  if (count < kLeastPairedQueries) return false;
  const auto [begin, end, _] = union_of(ranges, count);
  for (int i = 1; i < count; ++i) {
    if (ranges[i].shared < end) return false;
  }
  return end - begin >= kLeastPairedBlocks;
}

template <int kDistance>
INLINE Words swap_words(Words a) {
  return bits_of(swap_lanes<kDistance>(from_bits(a)));
}

INLINE uint32_t sum_of_words(Words a) {
  a = a + swap_words<8>(a);
  a = a + swap_words<4>(a);
  a = a + swap_words<2>(a);
  return (a + swap_words<1>(a)).r[0][0];
}

// Each word of a query or key is paired with its neighbour, so this meets each product twice.
INLINE uint32_t query_start(const int16_t* codes, int size) {
  Words twice = splat_word(0);
  for (int at = 0; at < size; at += 2 * kLanes) {
    const Words words = load_words(reinterpret_cast<const uint8_t*>(codes + at));
    twice = less_own_term(twice, only_paired<2>(words), swap_words<1>(words));
  }
  return int32_t(sum_of_words(twice)) / 2;
}

INLINE void find_query_starts(const AttentionTask& task, AttentionScratch& scratch) {
  for (int i = 0; i < task.num_queries; ++i) {
    scratch.q_starts[i] = query_start(scratch.q[i], task.head_size);
    if (task.rotated_size)
      scratch.rotated_starts[i] = query_start(scratch.q[i] + kMaxHeadSize, task.rotated_size);
  }
  scratch.has_q_starts = true;
}

INLINE Words difference(Words a, Words b) { EACH_REGISTER(Words, a.r[i] - b.r[i]); }

// The tile's sums start from both sides' own terms.
template <int kVectors>
INLINE void start_tile(Words (&sums)[kPairedTileHeight][kVectors], const Words (&lanes)[kVectors],
                       const uint32_t* rows) {
  for_each_sum<kPairedTileHeight, kVectors>([&](int r, int v) __attribute__((always_inline)) {
    sums[r][v] = lanes[v] + splat_word(rows[r]);
  });
}

// Fetches two lines, so that `step` may be up to as long.
INLINE void fetch_lines(uintptr_t at) {
  prefetch(at);
  prefetch(at + 64);
}

// Meanwhile it fetches the blocks' values, `step` bytes for each 16 dimensions of a tile.
template <bool kRotated, int kBlocks>
NOINLINE void score_paired(const AttentionTask& task, int block, const Range* tiles, size_t step,
                           AttentionScratch& scratch) {
  const size_t size = kRotated ? task.rotated_size : task.head_size, end = code_bytes(size);
  const uint8_t* keys[kBlocks];
  Words key_starts[kBlocks];
  UNROLL for (int b = 0; b < kBlocks; ++b) {
    keys[b] = keys_of(task, 0, block + b) + (kRotated ? half_bytes(task.head_size) : 0);
    Words start = splat_word(0);
    for (const uint8_t* at = keys[b]; at < keys[b] + end; at += code_bytes(kLanes)) {
      UNROLL for (int d = 0; d < kLanes; d += 4) {
        if (is_plain_step(d / 4)) continue;
        start = less_own_term(start, load_words(at + code_bytes(d)),
                              load_words(at + code_bytes(d + 2)));
      }
    }
    key_starts[b] = start;
  }
  asm volatile("" ::"r"(key_starts) : "memory");  // They must not take registers from the products.
  size_t ahead = half_bytes(size);
  float* scores = block_scores(scratch.scores[0], block);
  for (size_t first = 0, count = task.num_queries; first < count;
       first += kPairedTileHeight, ++tiles) {
    if (block + kBlocks <= tiles->begin || block >= tiles->end) continue;
    Words sums[kPairedTileHeight][kBlocks];
    start_tile(sums, key_starts, (kRotated ? scratch.rotated_starts : scratch.q_starts) + first);
    const int16_t* q = scratch.q[first] + (kRotated ? kMaxHeadSize : 0);
    KEEP_LOOP for (size_t at = 0; at < end; at += code_bytes(kLanes), q += kLanes) {
      UNROLL for (int b = 0; b < kBlocks; ++b) fetch_lines(uintptr_t(keys[b]) + ahead);
      ahead += step;
      UNROLL for (int d = 0; d < kLanes; d += 4) {
        Words words[2][kBlocks];
        for_each_sum<2, kBlocks>([&](int next, int b) __attribute__((always_inline)) {
          words[next][b] = load_words(keys[b] + at + code_bytes(d + 2 * next));
        });
        add_step(sums, d / 4, q + d, q + d + 2, sizeof(scratch.q[0]), words);
      }
    }
    const float* q_scales = (kRotated ? scratch.rotated_scales : scratch.q_scales) + first;
    UNROLL for (int b = 0; b < kBlocks; ++b) {
      const Floats key_scales = scales_of(keys[b], size);
      UNROLL for (int r = 0; r < kPairedTileHeight; ++r) {
        float* to = scores + (first + r) * kScoreStride + b * kBlockSize;
        const Floats score = from_signed(sums[r][b]) * key_scales * splat(q_scales[r]);
        store(to, kRotated ? load(to) + score : score);
      }
    }
  }
}

// The codes of two blocks of weights, as `store_shorts` rounds them.
INLINE Words round_two_blocks(const float* weights, Floats inverse) {
  typedef uint32_t Wide __attribute__((vector_size(sizeof(Words))));
  typedef uint16_t Narrow __attribute__((vector_size(sizeof(Words) / 2)));
  Narrow codes[2];
  UNROLL for (int i = 0; i < 2; ++i) {
    const Floats shifted = fma(load(weights + i * kLanes), inverse, splat(kRounder));
    codes[i] = __builtin_convertvector(__builtin_bit_cast(Wide, shifted), Narrow);
  }
  if constexpr (kRegisters > 1) return read<Words>(codes);
  // Joined through memory, the two halves would stall.
  typedef uint64_t Half __attribute__((vector_size(sizeof(Narrow))));
  typedef uint64_t Whole __attribute__((vector_size(sizeof(Words))));
  const auto a = Half(codes[0]), b = Half(codes[1]);
  return __builtin_bit_cast(Words, Whole{a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]});
}

// Turns a tile's scores into integer weights, over the pairs of blocks that any of its queries
// sees.
NOINLINE void weigh_paired(const AttentionTask& task, const Range* ranges, int first, Range& tile,
                           AttentionScratch& scratch) {
  const int count = smaller(kPairedTileHeight, task.num_queries - first);
  weigh_tile(task, ranges, first, count, first, scratch);
  const int begin = tile.begin &= ~1, end = tile.end += tile.end % 2;
  for (int i = first; i < first + count; ++i) {
    const auto clear = [&](int from, int to) {
      for (; from < to; ++from) store(block_scores(scratch.scores[i], from), splat(0));
    };
    clear(begin, smaller(ranges[i].begin, end));
    clear(larger(ranges[i].end, begin), end);
  }
  Words twice[kPairedTileHeight] = {};
  Floats inverses[kPairedTileHeight];
  UNROLL for (int r = 0; r < kPairedTileHeight; ++r) inverses[r] =
      splat(1 / scratch.weight_scales[first + r]);
  const unsigned column = unsigned(begin) * kBlockSize % kSegmentSize;
  const float* from = scratch.scores[first] + column;
  int16_t* to = scratch.weights[first] + column;
  for (int block = begin; block < end; block += 2, from += 2 * kBlockSize, to += 2 * kBlockSize) {
    UNROLL for (int r = 0; r < kPairedTileHeight; ++r) {
      const size_t row = r * kScoreStride, next_tile = row + kPairedTileHeight * kScoreStride;
      __builtin_prefetch(to + next_tile);
      __builtin_prefetch(from + next_tile);
      __builtin_prefetch(from + next_tile + kBlockSize);
      const Words codes = round_two_blocks(from + row, inverses[r]);
      store(reinterpret_cast<uint8_t*>(to + row), codes);
      // A word is paired with the same one of the other block. Flipping the partner's top bits
      // takes 2 * kValueOffset from it, which gives back what the values lose in `pack_strip`.
      twice[r] = less_own_term(twice[r], only_paired<1>(codes),
                               swap_words<kBlockWords>(codes) ^ 0x80008000);
    }
  }
  UNROLL for (int r = 0; r < kPairedTileHeight; ++r) scratch.weight_starts[first + r] =
      sum_of_words(twice[r]) / 2;
}

// Copies 16 dimensions of the values, and sums their own terms up to each pair of blocks. Where no
// query sees, a block may hold anything, and must still not overflow beside a weight.
NOINLINE void pack_strip(const AttentionTask& task, int vector, Range all,
                         AttentionScratch& scratch) {
  auto& strip = scratch.strips[vector % kPairedVectors];
  auto& starts = scratch.strip_starts[vector % kPairedVectors];
  const auto load_codes = [](const uint8_t* from) {
    const Words words = load_words(from);
    const auto within = [](SignedShortRegister codes) {
      constexpr SignedShortRegister kLimit = int16_t(kLargestCode) - SignedShortRegister{};
      codes = codes > kLimit ? kLimit : codes;
      return WordRegister((codes < -kLimit ? -kLimit : codes) - kValueOffset);
    };
    EACH_REGISTER(Words, within(SignedShortRegister(words.r[i])));
  };
  const size_t row_bytes = task.head_size * sizeof(uint32_t);
  Words start = splat_word(0);
  for (int block = all.begin & ~1; block < all.end; block += 2) {
    const unsigned pair = unsigned(block) % kSegmentBlocks / 2;
    store(starts[pair], start);
    // A block outside the range has weights of zero, so its partner can stand in for it.
    const uint8_t* first =
        laid_out_values(task, 0, larger(block, all.begin), scratch) + vector * sizeof(Words);
    const uint8_t* second =
        laid_out_values(task, 0, smaller(block + 1, all.end - 1), scratch) + vector * sizeof(Words);
    UNROLL for (int word = 0; word < kBlockWords; ++word, first += row_bytes, second += row_bytes) {
      __builtin_prefetch(first + sizeof(Words));
      __builtin_prefetch(second + sizeof(Words));
      const bool is_plain = is_plain_step(word);
      const Words a = is_plain ? load_words(first) : load_codes(first);
      const Words b = is_plain ? load_words(second) : load_codes(second);
      store(strip[pair][word][0], a);
      store(strip[pair][word][1], b);
      if (!is_plain) start = less_own_term(start, a, b);
    }
    store(starts[pair + 1], start);
  }
}

// The keys that come next, one block for each of this segment's.
struct UpcomingKeys {
  uintptr_t blocks[kSegmentBlocks];
  size_t fetched, step;  // In bytes: of each block so far, and for each tile and vector.
};

template <int kVectors>
NOINLINE void weigh_strips(int num_queries, int vector, const Range* tiles, UpcomingKeys& upcoming,
                           AttentionScratch& scratch) {
  for (int first = 0; first < num_queries; first += kPairedTileHeight, ++tiles) {
    const size_t fetched = upcoming.fetched;
    upcoming.fetched += kVectors * upcoming.step;
    if (tiles->begin == tiles->end) continue;
    const size_t begin = unsigned(tiles->begin) % kSegmentBlocks / 2;
    const size_t end = begin + unsigned(tiles->end - tiles->begin) / 2;
    Words sums[kPairedTileHeight][kVectors], starts[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const auto& up_to = scratch.strip_starts[v];
      starts[v] = difference(load_words(up_to[end]), load_words(up_to[begin]));
    }
    start_tile(sums, starts, scratch.weight_starts + first);
    const int16_t* weights = scratch.weights[first] + begin * 2 * kBlockSize;
    const uintptr_t* ahead = upcoming.blocks + 2 * begin;
    KEEP_LOOP for (size_t pair = begin; pair < end; ++pair, weights += 2 * kBlockSize, ahead += 2) {
      UNROLL for (int word = 0; word < kBlockWords; ++word) {
        if (word % 4 == 1) fetch_lines(ahead[word / 4] + fetched);
        if (word % 4 == 2 && kVectors > 1) fetch_lines(ahead[word / 4] + fetched + 128);
        Words values[2][kVectors];
        for_each_sum<2, kVectors>([&](int next, int v) __attribute__((always_inline)) {
          values[next][v] = load_words(scratch.strips[v][pair][word][next]);
        });
        add_step(sums, word, weights + 2 * word, weights + kBlockSize + 2 * word,
                 sizeof(scratch.weights[0]), values);
      }
    }
    for_each_sum<kPairedTileHeight, kVectors>([&](int r, int v) __attribute__((always_inline)) {
      store(scratch.segment[first + r].sums + (vector + v) * kLanes,
            from_signed(sums[r][v]) * splat(scratch.weight_scales[first + r]));
    });
  }
}

// Fills scratch.segment for every query.
NOINLINE void attend_paired(const AttentionTask& task, const Range* ranges,
                            AttentionScratch& scratch) {
  const int count = task.num_queries, num_vectors = task.head_size / kLanes;
  const Range all = union_of(ranges, count);
  Range tiles[kMaxQueries / kPairedTileHeight];
  int num_tiles = 0;
  for (int first = 0; first < count; first += kPairedTileHeight) {
    tiles[num_tiles++] = union_of(ranges + first, smaller(kPairedTileHeight, count - first));
  }
  const auto step_for = [&](size_t bytes) { return bytes / (num_vectors * num_tiles); };

  if (!scratch.has_q_starts) find_query_starts(task, scratch);
  in_pieces<kPairedVectors>(all.begin, all.end, [&]<int kBlocks>(int block) {
    score_paired<false, kBlocks>(task, block, tiles, step_for(values_offset(task)), scratch);
    if (!task.rotated_size) return;
    score_paired<true, kBlocks>(task, block, tiles, 0, scratch);
    for (int b = 0; b < kBlocks; ++b) turn_to_values(task, 0, block + b, scratch);
  });
  for (int tile = 0; tile < num_tiles; ++tile) {
    weigh_paired(task, ranges, tile * kPairedTileHeight, tiles[tile], scratch);
  }

  UpcomingKeys upcoming{
      .blocks = {}, .fetched = 0, .step = step_for(half_bytes(task.head_size + task.rotated_size))};
  for (int block = all.begin & ~1; block < ((all.end + 1) & ~1); ++block) {
    const Query& last = task.queries[count - 1];
    const int seen = smaller(larger(block, last.begin / kBlockSize), (last.end - 1) / kBlockSize);
    upcoming.blocks[unsigned(block) % kSegmentBlocks] =
        upcoming_keys(task, count - 1, seen, scratch.is_one_segment);
  }
  in_pieces<kPairedVectors>(0, num_vectors, [&]<int kVectors>(int vector) {
    for (int v = 0; v < kVectors; ++v) pack_strip(task, vector + v, all, scratch);
    weigh_strips<kVectors>(count, vector, tiles, upcoming, scratch);
  });
}

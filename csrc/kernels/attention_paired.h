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
    twice = less_own_term(twice, words, swap_words<1>(words));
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
INLINE void start_tile(Words (&sums)[kPairedTileHeight][1], Words lanes, const uint32_t* rows) {
  UNROLL for (int r = 0; r < kPairedTileHeight; ++r) sums[r][0] = lanes + splat_word(rows[r]);
}

// Fetches two lines, so that `step` may be up to as long.
INLINE void fetch_lines(uintptr_t at) {
  prefetch(at);
  prefetch(at + 64);
}

// Meanwhile it fetches the block's values, `step` bytes for each 16 dimensions of a tile.
template <bool kRotated>
NOINLINE void score_paired(const AttentionTask& task, int block, const Range* tiles, size_t step,
                           AttentionScratch& scratch) {
  const size_t size = kRotated ? task.rotated_size : task.head_size;
  const uint8_t* keys = keys_of(task, 0, block) + (kRotated ? half_bytes(task.head_size) : 0);
  const uint8_t* end = keys + code_bytes(size);
  alignas(64) uint8_t key_start[sizeof(Words)];
  Words start = splat_word(0);
  for (const uint8_t* at = keys; at < end; at += 2 * sizeof(Words)) {
    start = less_own_term(start, load_words(at), load_words(at + sizeof(Words)));
  }
  store(key_start, start);
  uintptr_t ahead = uintptr_t(keys) + half_bytes(size);
  float* scores = block_scores(scratch.scores[0], block);
  for (size_t first = 0, count = task.num_queries; first < count;
       first += kPairedTileHeight, ++tiles) {
    if (block < tiles->begin || block >= tiles->end) continue;
    Words sums[kPairedTileHeight][1];
    start_tile(sums, load_words(key_start),
               (kRotated ? scratch.rotated_starts : scratch.q_starts) + first);
    const int16_t* q = scratch.q[first] + (kRotated ? kMaxHeadSize : 0);
    KEEP_LOOP for (const uint8_t* at = keys; at < end; at += code_bytes(kLanes), q += kLanes) {
      fetch_lines(ahead);
      ahead += step;
      UNROLL for (int d = 0; d < kLanes; d += 4) {
        const Words words[2][1] = {{load_words(at + code_bytes(d))},
                                   {load_words(at + code_bytes(d + 2))}};
        add_two_dots<true>(sums, q + d, q + d + 2, sizeof(scratch.q[0]), words);
      }
    }
    const float* q_scales = (kRotated ? scratch.rotated_scales : scratch.q_scales) + first;
    const Floats key_scales = scales_of(keys, size);
    UNROLL for (int r = 0; r < kPairedTileHeight; ++r) {
      float* to = scores + (first + r) * kScoreStride;
      const Floats score = from_signed(sums[r][0]) * key_scales * splat(q_scales[r]);
      store(to, kRotated ? load(to) + score : score);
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
  return read<Words>(codes);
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
      twice[r] = less_own_term(twice[r], codes, swap_words<kBlockWords>(codes) ^ 0x80008000);
    }
  }
  UNROLL for (int r = 0; r < kPairedTileHeight; ++r) scratch.weight_starts[first + r] =
      sum_of_words(twice[r]) / 2;
}

// Copies 16 dimensions of the values, and sums their own terms up to each pair of blocks. Where no
// query sees, a block may hold anything, and must still not overflow beside a weight.
NOINLINE void pack_strip(const AttentionTask& task, int vector, Range all,
                         AttentionScratch& scratch) {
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
    store(scratch.strip_starts[pair], start);
    // A block outside the range has weights of zero, so its partner can stand in for it.
    const uint8_t* first =
        laid_out_values(task, 0, larger(block, all.begin), scratch) + vector * sizeof(Words);
    const uint8_t* second =
        laid_out_values(task, 0, smaller(block + 1, all.end - 1), scratch) + vector * sizeof(Words);
    UNROLL for (int word = 0; word < kBlockWords; ++word, first += row_bytes, second += row_bytes) {
      __builtin_prefetch(first + sizeof(Words));
      __builtin_prefetch(second + sizeof(Words));
      const Words a = load_codes(first), b = load_codes(second);
      store(scratch.strip[pair][word][0], a);
      store(scratch.strip[pair][word][1], b);
      start = less_own_term(start, a, b);
    }
    store(scratch.strip_starts[pair + 1], start);
  }
}

// The keys that come next, one block for each of this segment's.
struct UpcomingKeys {
  uintptr_t blocks[kSegmentBlocks];
  size_t fetched, step;  // In bytes: of each block so far, and for each tile.
};

NOINLINE void weigh_strip(int num_queries, int vector, const Range* tiles, UpcomingKeys& upcoming,
                          AttentionScratch& scratch) {
  for (int first = 0; first < num_queries; first += kPairedTileHeight, ++tiles) {
    const size_t fetched = upcoming.fetched;
    upcoming.fetched += upcoming.step;
    if (tiles->begin == tiles->end) continue;
    const size_t begin = unsigned(tiles->begin) % kSegmentBlocks / 2;
    const size_t end = begin + unsigned(tiles->end - tiles->begin) / 2;
    Words sums[kPairedTileHeight][1];
    start_tile(
        sums,
        difference(load_words(scratch.strip_starts[end]), load_words(scratch.strip_starts[begin])),
        scratch.weight_starts + first);
    const int16_t* weights = scratch.weights[first] + begin * 2 * kBlockSize;
    const uintptr_t* ahead = upcoming.blocks + 2 * begin;
    KEEP_LOOP for (const auto* pair = scratch.strip + begin; pair < scratch.strip + end;
                   ++pair, weights += 2 * kBlockSize, ahead += 2) {
      UNROLL for (int word = 0; word < kBlockWords; ++word) {
        if (word % 4 == 1) fetch_lines(ahead[word / 4] + fetched);
        const Words values[2][1] = {{load_words((*pair)[word][0])}, {load_words((*pair)[word][1])}};
        add_two_dots<true>(sums, weights + 2 * word, weights + kBlockSize + 2 * word,
                           sizeof(scratch.weights[0]), values);
      }
    }
    UNROLL for (int r = 0; r < kPairedTileHeight; ++r) {
      store(scratch.segment[first + r].sums + vector * kLanes,
            from_signed(sums[r][0]) * splat(scratch.weight_scales[first + r]));
    }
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
  for (int block = all.begin; block < all.end; ++block) {
    score_paired<false>(task, block, tiles, step_for(values_offset(task)), scratch);
    if (!task.rotated_size) continue;
    score_paired<true>(task, block, tiles, 0, scratch);
    turn_to_values(task, 0, block, scratch);
  }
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
  for (int vector = 0; vector < num_vectors; ++vector) {
    pack_strip(task, vector, all, scratch);
    weigh_strip(count, vector, tiles, upcoming, scratch);
  }
}

// Attention in which every query sees every position, as in a tower or BERT. Lanes hold queries, so
// the softmax needs no work across lanes, and no query can change another's bits.
//
// Order, for one query: within a tract, a weight is 2^weight_bits * exp(score - the tract's exact
// maximum), rounded to an integer. Both products and the total of the weights are exact. Tracts are
// folded in ascending order.

// Weights and values leave the room that `add_two_dots` needs, and their sums fit in 32 bits.
INLINE float largest_value(int weight_bits) { return float(32766 - (1 << weight_bits)); }
// Of one dimension's sizes over a tract.
INLINE float value_total(int weight_bits) { return float(262000 >> (weight_bits - 13)); }

constexpr int kQueryVectors = kRegisters == 1 ? 2 : 1;
constexpr int kTractTileHeight = kPairsProducts ? kPairedTileHeight : kQueryTileHeight;
constexpr int kTractWords = kTractSize / 2;
static_assert(kTractSize % kTractTileHeight == 0);

// Of a tract's values and weights, word i is paired with this much further on.
INLINE int half_of_words(int num_positions) { return (num_positions + 3) / 4; }

// Where the parts of a tract lie. Heads are padded with zeros.
template <class Byte>
struct TractLayout {
  TractLayout(Byte* tract, int head_size)
      : size((head_size + kLanes - 1) / kLanes * kLanes),
        half((head_size + 3) / 4),
        keys(tract),
        values(keys + kTractSize * size * 2),
        key_starts(values + kTractSize * size * 2),
        value_starts(key_starts + kTractSize * 4),
        value_scales(value_starts + size * 4),
        key_scale(value_scales + size * 4) {}

  int size, half;  // Word i of a key is paired with word i + half.
  Byte* keys;      // [position][size] codes
  Byte* values;    // [position / 2][size][2] codes
  Byte *key_starts, *value_starts, *value_scales, *key_scale;
};

INLINE const float* padded_head(const float* head, int head_size, float* room) {
  if (head_size % kLanes == 0) return head;
  store(room + head_size / kLanes * kLanes, splat(0));
  __builtin_memcpy(room, head, head_size * sizeof(float));
  return room;
}

INLINE Words join_shorts(Floats low, Floats high) {
  return (bits_of(low) & 0xffff) | bits_of(high) << 16;
}

// What `short_scale` gives for these sums of squares and largest sizes, if they are finite.
INLINE Floats head_scales(Floats squares, Floats top) {
  return max(square_root(squares) * splat(1 / kHeadLength), top * splat(1 / kLargestCode));
}

// The largest `short_scale` of the keys, for one square root.
INLINE float scale_of_keys(const TractRows& rows, int size) {
  float room[kMaxHeadSize];
  Floats longest = splat(0), top = splat(1e-15f), overflow = splat(0);
  for (int row = 0; row < rows.count; ++row) {
    const float* key = padded_head(rows.k + row * rows.k_stride, rows.head_size, room);
    Floats squares = splat(0);
    for (int d = 0; d < size; d += kLanes) {
      // Rows are too far apart for the CPU's prefetcher. The next head is likely the next task.
      prefetch(uintptr_t(rows.k + row * rows.k_stride + rows.head_size + d));
      __builtin_prefetch(rows.v + row * rows.v_stride + d);
      squares = fma(load(key + d), load(key + d), squares);
      top = max(abs(load(key + d)), top);
    }
    squares = sum_of_lanes(squares);
    longest = max(squares, longest);
    overflow = overflow + (squares - squares);
  }
  return lane(head_scales(longest, max_of_lanes(top)) + overflow, 0);
}

INLINE void write_keys(const TractRows& rows, const TractLayout<uint8_t>& at) {
  const float scale = scale_of_keys(rows, at.size);
  write(at.key_scale, scale);
  auto* codes = reinterpret_cast<int16_t*>(at.keys);
  float room[kMaxHeadSize];
  for (int row = 0; row < rows.count; ++row) {
    const float* key = padded_head(rows.k + row * rows.k_stride, rows.head_size, room);
    store_shorts(codes + row * at.size, key, at.size, scale);
  }
  // A tile reads past the last key, but those scores are not used.
  for (int row = 0; row < rows.count && kPairsProducts; ++row) {
    write(at.key_starts + 4 * row, negated_own_term(codes + row * at.size, 2 * at.half));
  }
}

INLINE void write_values(const TractRows& rows, const TractLayout<uint8_t>& at) {
  const int count = rows.count, half = half_of_words(count);
  const Floats by_top = splat(1 / largest_value(rows.weight_bits));
  const Floats by_total = splat(1 / value_total(rows.weight_bits));
  float room[kLanes];
  for (int d = 0; d < at.size; d += kLanes) {
    Floats values[kTractSize], total = splat(0), top = splat(1e-15f);
    const int width = smaller(kLanes, rows.head_size - d);
    for (int row = 0; row < count; ++row) {
      const Floats value = load(padded_head(rows.v + row * rows.v_stride + d, width, room));
      values[row] = value;
      total = total + abs(value);
      top = max(abs(value), top);
    }
    for (int row = count; row < 4 * half; ++row) values[row] = splat(0);
    const Floats scales = max(top * by_top, total * by_total) + (total - total);
    store(at.value_scales + 4 * d, bits_of(scales));
    const Floats inverse = splat(1) / scales;
    const auto word = [&](int index) {
      const Words codes = join_shorts(fma(values[2 * index], inverse, splat(kRounder)),
                                      fma(values[2 * index + 1], inverse, splat(kRounder)));
      store(at.values + 4 * (index * at.size + d), codes);
      return codes;
    };
    Words start = splat_word(0);
    for (int index = 0; index < half; ++index) {
      start = less_own_term(start, word(index), word(index + half));
    }
    store(at.value_starts + 4 * d, start);
  }
}

void write_tract(const TractRows& rows, uint8_t* tract) {
  const TractLayout at(tract, rows.head_size);
  write_keys(rows, at);
  write_values(rows, at);
}

// Up to kQueryVectors * 16 queries, on their way through the tracts.
struct QueryLanes {
  Words codes[kMaxHeadSize / 2][kQueryVectors], starts[kQueryVectors];
  Floats scales[kQueryVectors];  // From an integer score to a power of two, but for the key's.
  Floats tops[kQueryVectors], totals[kQueryVectors], sums[kMaxHeadSize][kQueryVectors];
  // Of the current tract.
  Floats scores[kTractSize][kQueryVectors];
  Words weights[kTractWords][kQueryVectors], weight_starts[kQueryVectors];
  Floats old_shares[kQueryVectors], new_shares[kQueryVectors];
};
static_assert(sizeof(QueryLanes) <= sizeof(AttentionScratch));

// Row r of the tile times the lanes. Its words are `stride` bytes after those of row r - 1.
template <int kRows>
INLINE void multiply_lanes(Words (&sums)[kRows][kQueryVectors], const uint8_t* row_starts,
                           const Words* lane_starts, const uint8_t* rows, size_t stride,
                           size_t step, int half, const Words (*lanes)[kQueryVectors]) {
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int v = 0; v < kQueryVectors; ++v) {
      sums[r][v] = kPairsProducts ? lane_starts[v] + splat_word(read<uint32_t>(row_starts + 4 * r))
                                  : splat_word(0);
    }
  }
  const uint8_t* second = rows + half * step;
  _Pragma("GCC unroll 2") for (const auto* end = lanes + half; lanes < end;
                               ++lanes, rows += step, second += step) {
    Words operands[2][kQueryVectors];
    UNROLL for (int v = 0; v < kQueryVectors; ++v) {
      operands[0][v] = lanes[0][v];
      operands[1][v] = lanes[half][v];
    }
    add_two_dots<kPairsProducts>(sums, rows, second, stride, operands);
  }
}

template <int kSize>
NOINLINE void score_tract(const TractLayout<const uint8_t>& at, int count, QueryLanes& own) {
  const size_t stride = 2 * (kSize ? kSize : at.size);
  for (int first = 0; first < count; first += kTractTileHeight) {
    // The values come next, and are read across their lines.
    for (size_t line = 0; line < kTractTileHeight * stride; line += 64) {
      __builtin_prefetch(at.values + first * stride + line);
    }
    Words dots[kTractTileHeight][kQueryVectors];
    multiply_lanes(dots, at.key_starts + 4 * first, own.starts, at.keys + first * stride, stride, 4,
                   at.half, own.codes);
    UNROLL for (int r = 0; r < kTractTileHeight; ++r) {
      UNROLL for (int v = 0; v < kQueryVectors; ++v) own.scores[first + r][v] =
          from_signed(dots[r][v]);
    }
  }
}

// 2^x, plus kRounder. Its relative error is under 4e-6, and it rounds to 0 below -1.
INLINE Floats rounded_power(Floats x) {
  x = max(x, splat(-2));
  const Floats shifted = x + splat(kRounder + 127), f = x - (shifted - splat(kRounder + 127));
  Floats p = splat(kRoughPower[0]);
  UNROLL for (int term = 1; term < 5; ++term) p = fma(p, f, splat(kRoughPower[term]));
  return fma(p, from_bits(bits_of(shifted) << 23), splat(kRounder));
}

NOINLINE void weigh_tract(float key_scale, int count, float weight_bits, QueryLanes& own) {
  constexpr float kLn2 = 0.693147181f;
  const int half = half_of_words(count);
  for (int v = 0; v < kQueryVectors; ++v) {
    for (int row = count; row < 4 * half; ++row) own.scores[row][v] = splat(-kInfinity);
    Floats best[] = {splat(-kInfinity), splat(-kInfinity)};
    for (int first = 0; first < 4 * half; first += 4) {
      UNROLL for (int i = 0; i < 4; ++i) best[i % 2] = max(own.scores[first + i][v], best[i % 2]);
    }
    const Floats top = max(best[0], best[1]), scale = own.scales[v] * splat(key_scale);
    KEEP_LOOP for (int index = 0; index < 2 * half; ++index) {
      Floats pair[2];
      UNROLL for (int i = 0; i < 2; ++i) {
        pair[i] = rounded_power(fma(own.scores[2 * index + i][v] - top, scale, splat(weight_bits)));
      }
      own.weights[index][v] = join_shorts(pair[0], pair[1]);
    }
    Words start = splat_word(0), total = splat_word(0);
    for (int index = 0; index < half; ++index) {
      const Words first = own.weights[index][v], second = own.weights[index + half][v];
      if (kPairsProducts) start = less_own_term(start, first, second);
      const Words minus_ones = splat_word(0xffffffff);
      total = less_own_term(less_own_term(total, first, minus_ones), second, minus_ones);
    }
    own.weight_starts[v] = start;
    const Floats level = top * scale, highest = max(own.tops[v], level);
    own.old_shares[v] = exp((own.tops[v] - highest) * splat(kLn2));
    own.new_shares[v] = exp((level - highest) * splat(kLn2));
    own.totals[v] = fma(from_signed(total), own.new_shares[v], own.totals[v] * own.old_shares[v]);
    own.tops[v] = highest;
  }
}

template <int kRows>
NOINLINE void sum_values(const TractLayout<const uint8_t>& at, int count, int first,
                         QueryLanes& own) {
  for (; first + kRows <= 4 * at.half; first += kRows) {
    Words dots[kRows][kQueryVectors];
    multiply_lanes(dots, at.value_starts + 4 * first, own.weight_starts, at.values + 4 * first, 4,
                   4 * at.size, half_of_words(count), own.weights);
    UNROLL for (int r = 0; r < kRows; ++r) {
      const Floats scale = splat(read<float>(at.value_scales + 4 * (first + r)));
      UNROLL for (int v = 0; v < kQueryVectors; ++v) {
        Floats& sum = own.sums[first + r][v];
        sum = fma(from_signed(dots[r][v]), scale * own.new_shares[v], sum * own.old_shares[v]);
      }
    }
  }
  if constexpr (kRows > 4) sum_values<4>(at, count, first, own);
  if constexpr (kRows == 4 && kTractTileHeight % 4) sum_values<2>(at, count, first, own);
}

// Rounds the queries of one vector as `short_scale` and `store_shorts` would, but across lanes.
// Lanes past the last query repeat it.
NOINLINE void load_query_lanes(const UnmaskedTask& task, int first, int v, QueryLanes& own) {
  const TractLayout at(task.tracts, task.head_size);
  Floats squares[kLanes], top = splat(1e-15f);
  for (int d = 0; d < at.size; d += kLanes) {
    Floats rows[kLanes], block[kLanes];
    float room[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      const float* q = task.q + smaller(first + i, task.num_queries - 1) * task.q_stride + d;
      __builtin_prefetch(q + kQueryVectors * kLanes * task.q_stride);
      rows[i] = load(padded_head(q, smaller(kLanes, task.head_size - d), room));
    }
    transpose(rows, block);
    UNROLL for (int i = 0; i < kLanes; ++i) {
      own.sums[d + i][v] = block[i];  // They are not yet in use.
      squares[i] = fma(block[i], block[i], d ? squares[i] : splat(0));
      top = max(abs(block[i]), top);
    }
  }
  UNROLL for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    UNROLL for (int i = 0; i < distance; ++i) squares[i] = squares[i] + squares[i + distance];
  }
  const Floats scales = head_scales(squares[0], top) + (squares[0] - squares[0]);
  const Floats inverse = splat(1) / scales;
  const auto word = [&](int index) {
    Floats pair[2];
    UNROLL for (int i = 0; i < 2; ++i) {
      pair[i] = fma(own.sums[2 * index + i][v], inverse, splat(kRounder));
      own.sums[2 * index + i][v] = splat(0);
    }
    return own.codes[index][v] = join_shorts(pair[0], pair[1]);
  };
  Words start = splat_word(0);
  for (int index = 0; index < at.half; ++index) {
    start = less_own_term(start, word(index), word(index + at.half));
  }
  own.starts[v] = start;
  own.scales[v] = scales * splat(task.scale * 1.44269504f);
  own.tops[v] = splat(-kInfinity);
  own.totals[v] = splat(0);
}

NOINLINE void store_query_lanes(const UnmaskedTask& task, int first, int v, const QueryLanes& own) {
  const int count = smaller(kLanes, task.num_queries - first);
  const Floats inverse = splat(1) / own.totals[v];
  for (int d = 0; d < task.head_size; d += kLanes) {
    Floats block[kLanes], rows[kLanes];
    UNROLL for (int i = 0; i < kLanes; ++i) block[i] = own.sums[d + i][v] * inverse;
    transpose(block, rows);
    for (int i = 0; i < count; ++i) {
      float* out = task.out + (first + i) * task.out_stride + d;
      __builtin_prefetch(out + kQueryVectors * kLanes * task.out_stride, 1);
      if (d + kLanes <= task.head_size) {
        store(out, rows[i]);
      } else {
        __builtin_memcpy(out, &rows[i], (task.head_size - d) * sizeof(float));
      }
    }
  }
}

void attend_unmasked(const UnmaskedTask& task, AttentionScratch& scratch) {
  auto& own = reinterpret_cast<QueryLanes&>(scratch);
  for (int first = 0; first < task.num_queries; first += kQueryVectors * kLanes) {
    for (int v = 0; v < kQueryVectors; ++v) load_query_lanes(task, first + v * kLanes, v, own);
    const uint8_t* tract = task.tracts;
    for (int left = task.num_positions; left > 0; left -= kTractSize, tract += task.tract_bytes) {
      const TractLayout at(tract, task.head_size);
      const int count = smaller(left, kTractSize);
      // A known stride saves the registers that would address each row.
      (at.size == 32   ? score_tract<32>
       : at.size == 64 ? score_tract<64>
       : at.size == 80 ? score_tract<80>
                       : score_tract<0>)(at, count, own);
      weigh_tract(read<float>(at.key_scale), count, float(task.weight_bits), own);
      sum_values<kTractTileHeight>(at, count, 0, own);
    }
    for (int v = 0; v < kQueryVectors; ++v) store_query_lanes(task, first + v * kLanes, v, own);
  }
}

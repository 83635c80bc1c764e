// Rows of activations to the RowType that a format multiplies. A scale belongs to one row and one
// group, so other rows cannot change a bit. A tile of integers is [groups][rows], and a tile of
// floats is [depth / 16][rows][16]. Either is one stream, read at constant offsets.
//
// For int8 and int4, rows and weights are both rotated by a Hadamard matrix within each group.
// That leaves the product as it was and spreads an outlier over its whole group.

constexpr int kGroupVectors = kGroupSize / kLanes;
// A batch of groups goes through one stage, then the next. The two stages of one group form a
// chain that is too long for the CPU to overlap with another.
constexpr int kBatch = 16;

template <int kDistance>
INLINE Floats butterfly_lanes(Floats a) {
  // The lanes whose number has this bit set take the difference.
  const Words numbers = bits_of(lane_numbers() + splat(kRounder));
  const Floats signs =
      from_bits((numbers & kDistance) << (31 - __builtin_ctz(kDistance)) | bits_of(splat(1)));
  return fma(a, signs, swap_lanes<kDistance>(a));
}

template <int kCount>
INLINE void butterfly_vectors(Floats (&x)[kCount]) {
  UNROLL for (int distance = 1; distance < kCount; distance *= 2) {
    UNROLL for (int i = 0; i < kCount; ++i) {
      if (i & distance) continue;
      const Floats a = x[i], b = x[i + distance];
      x[i] = a + b;
      x[i + distance] = a - b;
    }
  }
}

// Applied twice, it multiplies by 64.
INLINE void rotate_group(Floats (&x)[kGroupVectors]) {
  UNROLL for (int i = 0; i < kGroupVectors; ++i) {
    x[i] = butterfly_lanes<8>(butterfly_lanes<4>(butterfly_lanes<2>(butterfly_lanes<1>(x[i]))));
  }
  butterfly_vectors(x);
}

// Modulo 2^32: the sum of the codes at inputs 4i and 4i + 1, and of those at 4i + 2 and 4i + 3.
struct CodeSums {
  uint32_t first_pairs, second_pairs;
  float all;  // NaN if an input was not finite.
};

// Rounds x so that `largest` becomes `top_code`.
template <int kVectors>
INLINE CodeSums store_bytes(int8_t* codes, const Floats (&x)[kVectors], Floats largest,
                            float top_code) {
  const Floats inverse = splat(top_code) / largest;
  Floats total = splat(0);
  UNROLL for (int v = 0; v < kVectors; ++v) {
    const Floats shifted = fma(x[v], inverse, splat(kRounder));
    UNROLL for (int i = 0; i < kRegisters; ++i) {
      store_low_bytes(codes + v * kLanes + i * kRegisterLanes, bits_of(shifted).r[i]);
    }
    total = total + (shifted - splat(kRounder));
  }
  total = total + swap_lanes<8>(total);
  total = total + swap_lanes<4>(total);
  total = total + swap_lanes<1>(total);
  const Words sums = bits_of(total + splat(kRounder)) + splat_word(0u - read<uint32_t>(&kRounder));
  return {sums.r[0][0], sums.r[0][2], lane(total, 0) + lane(total, 2)};
}

template <int kVectors>
INLINE Floats largest_of(const Floats (&x)[kVectors]) {
  Floats top = splat(1e-30f);  // An all-zero group gets zero codes.
  UNROLL for (int v = 0; v < kVectors; ++v) top = max(abs(x[v]), top);
  return max_of_lanes(top);
}

template <int kSize>
INLINE void store_group(ByteGroup<kSize>& out, const Floats (&x)[kSize / kLanes], Floats largest,
                        int center, float top_code) {
  const CodeSums sums = store_bytes(out.codes, x, largest, top_code);
  out.scale = lane(largest, 0) * (1 / top_code) + nan_unless_finite(sums.all);
  out.total = out.scale * sums.all;
  out.start = center ? small_start(center, sums.first_pairs, sums.second_pairs)
                     : -kByteOffset * (sums.first_pairs + sums.second_pairs);
}

// The value that must become `top_code` for a group to keep within FormatInfo::row_length.
template <int kVectors>
INLINE Floats largest_within(const Floats (&x)[kVectors], int row_length, float top_code) {
  Floats squares = splat(0), top = splat(1e-15f);  // Below this, squares would vanish.
  UNROLL for (int v = 0; v < kVectors; ++v) {
    squares = fma(x[v], x[v], squares);
    // Unsigned bytes use all 8 bits, so two neighbours together must stay within 128.
    top = max(kVectors < kGroupVectors ? abs(x[v]) + swap_lanes<1>(abs(x[v])) : abs(x[v]), top);
  }
  squares = squares + swap_lanes<8>(squares);
  squares = squares + swap_lanes<4>(squares);
  squares = squares + swap_lanes<1>(squares);
  const float length = __builtin_sqrtf(lane(max(squares, swap_lanes<2>(squares)), 0));
  // Rounding lengthens 32 codes by at most 2.9.
  return max(max_of_lanes(top), splat(length * (top_code / float(row_length - 3))));
}

template <int kSize>
void to_rotated_bytes(const RowTask& task, const FormatInfo& format) {
  const int center = format.center, row_length = format.row_length;
  const float top_code = float(format.largest_row_code);
  constexpr int kVectors = kSize / kLanes, kParts = kGroupSize / kSize;
  Floats rotated[kBatch * kParts][kVectors], largest[kBatch * kParts];
  ByteGroup<kSize>* out = reinterpret_cast<ByteGroup<kSize>*>(task.tile) + task.row;
  const float *x = task.x, *input_scales = task.input_scales;
  const int depth = task.depth, height = task.height;
  for (int first = 0; first < depth; first += kBatch * kGroupSize) {
    const int count = smaller(kBatch, (depth - first) / kGroupSize);
    for (int g = 0; g < count; ++g) {
      Floats group[kGroupVectors];
      UNROLL for (int v = 0; v < kGroupVectors; ++v) {
        const int k = first + g * kGroupSize + v * kLanes;
        group[v] = load(x + k) * load(input_scales + k);
      }
      rotate_group(group);
      UNROLL for (int v = 0; v < kGroupVectors; ++v) {
        rotated[g * kParts + v / kVectors][v % kVectors] = group[v];
      }
    }
    for (int g = 0; g < count * kParts; ++g) {
      largest[g] =
          row_length ? largest_within(rotated[g], row_length, top_code) : largest_of(rotated[g]);
    }
    for (int g = 0; g < count * kParts; ++g, out += height) {
      store_group(*out, rotated[g], largest[g], center, top_code);
    }
  }
}

template <int kSize>
void to_bytes(const RowTask& task, const FormatInfo& format) {
  const int center = format.center;
  const float top_code = float(format.largest_row_code);
  ByteGroup<kSize>* out = reinterpret_cast<ByteGroup<kSize>*>(task.tile) + task.row;
  const int height = task.height;
  Floats groups[kBatch][kSize / kLanes], largest[kBatch];
  for (const float *x = task.x, *end = x + task.depth; x < end;) {
    const int count = smaller(kBatch, int(end - x) / kSize);
    for (int g = 0; g < count; ++g, x += kSize) {
      UNROLL for (int v = 0; v < kSize / kLanes; ++v) {
        groups[g][v] = load(x + v * kLanes);
        // The CPU's prefetcher stops at the end of a page, which is about a row.
        __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(x + v * kLanes) + 4096));
      }
      largest[g] = largest_of(groups[g]);
    }
    for (int g = 0; g < count; ++g, out += height)
      store_group(*out, groups[g], largest[g], center, top_code);
  }
}

// A sum of int16 products is at most the product of the two sides' Euclidean lengths, so scaling
// them to these lengths keeps it within 32 bits, with a margin for rounding.
constexpr float kShortRowLength = 65500, kShortWeightLength = 32760;
constexpr float kLargestShort = 32766;

// The scale at which the values have at most this length, and fit in int16.
// It is NaN if their squares overflow.
INLINE float short_scale(const float* x, int count, float length, float largest = kLargestShort) {
  Floats squares = splat(0), top = splat(1e-15f);  // Below this, squares would vanish.
  for (int i = 0; i < count; i += kLanes) {
    squares = fma(load(x + i), load(x + i), squares);
    top = max(abs(load(x + i)), top);
  }
  const float total = lane(sum_of_lanes(squares), 0);
  const float by_length = __builtin_sqrtf(total) * (1 / length);
  const float by_top = lane(max_of_lanes(top), 0) * (1 / largest);
  return (by_length > by_top ? by_length : by_top) + nan_unless_finite(total);
}

INLINE void store_shorts(int16_t* to, const float* x, int count, float scale) {
  const Floats inverse = splat(1 / scale);
  for (int first = 0; first < count; first += kLanes) {
    const Words codes = bits_of(fma(load(x + first), inverse, splat(kRounder)));
    UNROLL for (int i = 0; i < kRegisters; ++i)
        store_low_shorts(to + first + i * kRegisterLanes, codes.r[i]);
  }
}

template <int kDistance = kRegisterLanes / 2>
INLINE uint32_t sum_of_words(WordRegister a) {
  a += WordRegister(swap_within<kDistance>(FloatRegister(a)));
  if constexpr (kDistance > 1) return sum_of_words<kDistance / 2>(a);
  return a[0];
}

// Less the sum of each code times the one `half` further on.
INLINE uint32_t negated_own_term(const int16_t* codes, int half) {
  constexpr int kCodes = kRegisterBytes / sizeof(int16_t);
  WordRegister sums{};
  int k = 0;
  for (; k + kCodes <= half; k += kCodes) {
    const int16_t* first = codes + k;
    sums = dot<Dot::kShorts>(sums, read<WordRegister>(first), read<WordRegister>(first + half));
  }
  uint32_t sum = sum_of_words(sums);
  for (; k < half; ++k) sum += codes[k] * codes[k + half];
  return -sum;
}

template <int kLargest>
void to_shorts(const RowTask& task) {
  auto* groups = reinterpret_cast<ShortGroup<kGroupSize>*>(task.tile) + task.row;
  const float* x = task.x;
  const int count = task.depth / kGroupSize, height = task.height;
  for (int g = 0; g < count; ++g)
    groups[g * height].scale =
        short_scale(x + g * kGroupSize, kGroupSize, kShortRowLength, kLargest);
  for (int g = 0; g < count; ++g) {
    store_shorts(groups[g * height].codes, x + g * kGroupSize, kGroupSize,
                 groups[g * height].scale);
  }
  for (int g = 0; g < count && kPairsProducts && !kMixesProducts && kLargest < kLargestShort; ++g) {
    groups[g * height].start = negated_own_term(groups[g * height].codes, kGroupSize / 2);
  }
}

void to_floats(const RowTask& task) {
  float* out = reinterpret_cast<float*>(task.tile) + task.row * kLanes;
  const float* x = task.x;
  const int depth = task.depth, height = task.height;
  for (int k = 0; k < depth; k += kLanes) store(out + k * height, load(x + k));
}

void prepare_row(const FormatInfo& format, const RowTask& task) {
  switch (format.rows) {
    case RowType::kFloats:
      return to_floats(task);
    case RowType::kShorts:
      return (format.row_length ? to_shorts<kInfo<Format::kInt15>.row_length>
                                : to_shorts<int(kLargestShort)>)(task);
    case RowType::kRotatedBytes:
      return (format.group_size == 32 ? to_rotated_bytes<32> : to_rotated_bytes<64>)(task, format);
    case RowType::kBytes:
      return (format.group_size == 16 ? to_bytes<16> : to_bytes<32>)(task, format);
  }
}

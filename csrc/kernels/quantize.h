// Rows of activations to integers, in groups of 64 inputs. A scale belongs to one row and one
// group, so other rows cannot change a bit. A tile is [depth / 64][rows] of groups.
//
// For int8 and int4, rows and weights are both rotated by a Hadamard matrix within each group.
// That leaves the product as it was and spreads an outlier over its whole group.

constexpr int kGroupVectors = kGroupSize / kLanes;
// Groups go through two stages a batch at a time: both are too long a chain for the CPU to overlap.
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

INLINE void round_group(const Floats (&x)[kGroupVectors], Floats largest, ByteGroup& group) {
  const Floats inverse = splat(127) / largest;
  Floats total = splat(0);
  UNROLL for (int v = 0; v < kGroupVectors; ++v) {
    const Floats shifted = fma(x[v], inverse, splat(kRounder));
    UNROLL for (int i = 0; i < kRegisters; ++i) {
      store_low_bytes(group.codes + v * kLanes + i * kRegisterLanes, bits_of(shifted).r[i]);
    }
    total = total + (shifted - splat(kRounder));
  }
  total = total + swap_lanes<8>(total);
  total = total + swap_lanes<4>(total);
  total = total + swap_lanes<1>(total) + splat(kRounder);
  // The codes at inputs 4i and 4i + 1, and at 4i + 2 and 4i + 3, summed modulo 2^32.
  const Words sums = bits_of(total) + splat_word(0u - read<uint32_t>(&kRounder));
  const uint32_t first_pairs = sums.r[0][0], second_pairs = sums.r[0][2];
  group.scale = lane(largest, 0) * (1.f / 127);
  group.int4_start = int4_start(first_pairs, second_pairs);
  group.int8_start = int8_start(first_pairs + second_pairs);
}

void quantize_row(const float* x, const float* input_scales, int depth, uint8_t* tile, int row,
                  int height) {
  Floats rotated[kBatch][kGroupVectors], largest[kBatch];
  ByteGroup* out = reinterpret_cast<ByteGroup*>(tile) + row;
  for (int first = 0; first < depth; first += kBatch * kGroupSize) {
    const int count = smaller(kBatch, (depth - first) / kGroupSize);
    for (int g = 0; g < count; ++g) {
      Floats group[kGroupVectors];
      UNROLL for (int v = 0; v < kGroupVectors; ++v) {
        const int k = first + g * kGroupSize + v * kLanes;
        group[v] = load(x + k) * load(input_scales + k);
      }
      rotate_group(group);
      Floats top = splat(1e-30f);  // An all-zero group gets zero codes.
      UNROLL for (int v = 0; v < kGroupVectors; ++v) {
        rotated[g][v] = group[v];
        top = max(abs(group[v]), top);
      }
      largest[g] = max_of_lanes(top);
    }
    for (int g = 0; g < count; ++g, out += height) round_group(rotated[g], largest[g], *out);
  }
}

// A sum of int16 products is at most the product of the two sides' Euclidean lengths, so scaling
// them to these lengths keeps it within 32 bits, with a margin for rounding.
constexpr float kShortRowLength = 65500, kShortWeightLength = 32760;
constexpr float kLargestShort = 32766;

// The scale at which the values have at most this length, and fit in int16. It is always finite.
INLINE float short_scale(const float* x, int count, float length) {
  Floats squares = splat(0), top = splat(1e-15f);  // Below this, squares would vanish.
  for (int i = 0; i < count; i += kLanes) {
    squares = fma(load(x + i), load(x + i), squares);
    top = max(abs(load(x + i)), top);
  }
  const float by_length = __builtin_sqrtf(lane(sum_of_lanes(squares), 0)) * (1 / length);
  const float by_top = lane(max_of_lanes(top), 0) * (1 / kLargestShort);
  const float scale = by_length > by_top ? by_length : by_top;
  return scale < 1e30f ? scale : 1e30f;
}

INLINE void store_shorts(int16_t* to, const float* x, int count, float scale) {
  const Floats inverse = splat(1 / scale);
  for (int first = 0; first < count; first += kLanes) {
    const Words codes = bits_of(fma(load(x + first), inverse, splat(kRounder)));
    UNROLL for (int i = 0; i < kRegisters; ++i)
        store_low_shorts(to + first + i * kRegisterLanes, codes.r[i]);
  }
}

void round_row(const float* x, int depth, uint8_t* tile, int row, int height) {
  ShortGroup* groups = reinterpret_cast<ShortGroup*>(tile) + row;
  const int count = depth / kGroupSize;
  for (int g = 0; g < count; ++g)
    groups[g * height].scale = short_scale(x + g * kGroupSize, kGroupSize, kShortRowLength);
  for (int g = 0; g < count; ++g) {
    store_shorts(groups[g * height].codes, x + g * kGroupSize, kGroupSize,
                 groups[g * height].scale);
  }
}

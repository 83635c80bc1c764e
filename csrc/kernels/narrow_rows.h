// Rows of activations for the narrow formats, whose sums must fit in 16 bits (see `Narrow`).
//
// A weight's code lies from 0 to 2 * `half`, and `zero` is taken off it. A sum of such values times
// x is then at most half * sum(|x|) + |half - zero| * |sum(x)|, whatever the weights are.

// The lanes of a word's low half are 4i and 4i + 1.
INLINE Floats by_half(Floats low, Floats high) {
  return if_less(from_signed(bits_of(lane_numbers() + splat(kRounder)) & 2), splat(1), low, high);
}

// The sum over the lanes of the same half, within each `kWords` words.
template <int kWords>
INLINE Floats sum_of_half(Floats a) {
  if constexpr (kWords > 2) a = a + swap_lanes<8>(a);
  a = a + swap_lanes<4>(a);
  return a + swap_lanes<1>(a);
}

INLINE Floats store_codes(int8_t* codes, Floats x, Floats inverse) {
  const Floats shifted = fma(x, inverse, splat(kRounder));
  UNROLL for (int i = 0; i < kRegisters; ++i) {
    store_low_bytes(codes + i * kRegisterLanes, bits_of(shifted).r[i]);
  }
  return shifted - splat(kRounder);
}

// Of an integer below 2^22.
INLINE uint32_t integer_bits(float a) {
  const float shifted = a + kRounder;
  return read<uint32_t>(&shifted) - read<uint32_t>(&kRounder);
}

// A quad's positive codes add up to at most 128, as do its negative ones. Rounding may add 2.
constexpr float kQuadTotal = 126.4f;
// With this, all of a group's codes times their multipliers add up to less than 2^22.
constexpr float kLargestMultiplier = 4094;

template <int kSize>
void to_quads(const RowTask& task) {
  constexpr int kVectors = kSize / kLanes;
  auto* out = reinterpret_cast<QuadGroup<kSize>*>(task.tile) + task.row;
  const int height = task.height;
  Floats totals[kBatch][kVectors];  // Twice the larger of a quad's two totals.
  float largest[kBatch];
  for (const float *x = task.x, *end = x + task.depth; x < end;) {
    const int count = smaller(kBatch, int(end - x) / kSize);
    for (int g = 0; g < count; ++g) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats inputs = load(x + g * kSize + v * kLanes);
        totals[g][v] = sum_of_half<2>(abs(inputs)) + abs(sum_of_half<2>(inputs));
      }
      Floats top = splat(1e-28f);  // An all-zero group gets zero codes.
      UNROLL for (int v = 0; v < kVectors; ++v) top = max(totals[g][v], top);
      top = max(top, swap_lanes<8>(top));
      largest[g] = lane(max(top, swap_lanes<2>(top)), 0);
    }
    for (int g = 0; g < count; ++g, x += kSize, out += height) {
      const float ratio = kLargestMultiplier / largest[g];
      Floats total = splat(0);
      UNROLL for (int v = 0; v < kVectors; ++v) {
        // Rounded up, so that the quad keeps within its total.
        const Floats shifted = fma(totals[g][v], splat(ratio), splat(0.51f)) + splat(kRounder);
        const Floats multiplier = shifted - splat(kRounder);
        const Floats codes = store_codes(out->codes + v * kLanes, load(x + v * kLanes),
                                         splat(2 * kQuadTotal * ratio) / multiplier);
        total = fma(codes, multiplier, total);
        const Words both = (bits_of(shifted) & 0xffff) | bits_of(swap_lanes<2>(shifted)) << 16;
        out->multipliers[2 * v] = both.r[0][0];
        out->multipliers[2 * v + 1] = both.r[8 / kRegisterLanes][8 % kRegisterLanes];
      }
      const float all = lane(sum_of_lanes(total), 0);
      out->scale = largest[g] * (0.5f / kQuadTotal / kLargestMultiplier) + nan_unless_finite(all);
      out->start = -128 * integer_bits(all);
    }
  }
}

// `kSize` is that of two groups.
template <int kSize>
void to_twins(const RowTask& task, const FormatInfo& format) {
  constexpr int kVectors = kSize / kLanes;
  const float half = float(format.center) - 0.5f, skew = __builtin_fabsf(half - float(format.zero));
  // Rounding moves each of a group's codes by at most a half.
  const float room = 127 / (32766 - (half + skew) * (kSize / 4));
  const uint32_t zero = format.zero;
  auto* out = reinterpret_cast<TwinGroups<kSize>*>(task.tile) + task.row;
  const int height = task.height;
  Floats woven[kBatch][kVectors];
  float largest[kBatch];
  for (const float *x = task.x, *end = x + task.depth; x < end;) {
    const int count = smaller(kBatch, int(end - x) / kSize);
    for (int g = 0; g < count; ++g, x += kSize) {
      UNROLL for (int v = 0; v < kVectors / 2; ++v) {
        const Floats first = load(x + v * kLanes), second = load(x + kSize / 2 + v * kLanes);
        woven[g][2 * v] = by_half(first, swap_lanes<2>(second));
        woven[g][2 * v + 1] = by_half(swap_lanes<2>(first), second);
      }
      Floats sizes = abs(woven[g][0]), sums = woven[g][0], top = max(sizes, splat(1e-30f));
      UNROLL for (int v = 1; v < kVectors; ++v) {
        sizes = sizes + abs(woven[g][v]);
        sums = sums + woven[g][v];
        top = max(abs(woven[g][v]), top);
      }
      const Floats bound = fma(sum_of_half<4>(sizes), splat(half * room),
                               abs(sum_of_half<4>(sums)) * splat(skew * room));
      largest[g] = lane(max_of_lanes(max(bound, top)), 0);
    }
    for (int g = 0; g < count; ++g, out += height) {
      const Floats inverse = splat(127 / largest[g]);
      Floats total = splat(0);
      UNROLL for (int v = 0; v < kVectors; ++v) {
        total = total + store_codes(out->codes + v * kLanes, woven[g][v], inverse);
      }
      total = sum_of_half<4>(total);
      const float first = lane(total, 0), second = lane(total, 2);
      out->scale = largest[g] * (1.f / 127) + nan_unless_finite(first + second + largest[g]);
      out->totals[0] = out->scale * first;
      out->totals[1] = out->scale * second;
      out->start = (-zero * integer_bits(first) & 0xffff) | (-zero * integer_bits(second)) << 16;
    }
  }
}

void prepare_any_row(const FormatInfo& format, const RowTask& task) {
  switch (format.narrow) {
    case Narrow::kNo:
      return prepare_row(format, task);
    case Narrow::kQuads:
      return (format.group_size == 16 ? to_quads<16> : to_quads<32>)(task);
    case Narrow::kTwins:
      return (format.group_size == 16 ? to_twins<32> : to_twins<64>)(task, format);
  }
}

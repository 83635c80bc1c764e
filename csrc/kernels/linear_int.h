// sums[rows, 32] = tile[rows, depth] * strip, with int8 or int4 weights and int8 activations.
//
// Both sides are rotated by a Hadamard matrix within each group of 64 inputs before they are
// rounded. That leaves the product as it was and spreads an outlier over its whole group.
//
// Order: a group's sum is an exact integer. Groups are folded in ascending order, each by
// sum = fma(integer, row scale * column scale, sum). A scale belongs to one row and one group,
// so other rows cannot change a bit.
//
// A tile is [depth / 64][rows] of QuantizedGroup.

constexpr int kGroupVectors = kGroupSize / kLanes;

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

INLINE void round_group(const Floats (&x)[kGroupVectors], Floats largest, QuantizedGroup& group) {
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
  // Two passes over a few groups at a time: one pass is a chain too long for the CPU to overlap.
  constexpr int kBatch = 16;
  Floats rotated[kBatch][kGroupVectors], largest[kBatch];
  QuantizedGroup* out = reinterpret_cast<QuantizedGroup*>(tile) + row;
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

// The exact sums of one group, with the tile in registers.
template <bool kBytes, int kRows, int kPanels>
INLINE void sum_group(const uint8_t* codes, int first_panel, const QuantizedGroup* tile,
                      Lookahead& ahead, Words (&sums)[kRows][kPanels]) {
  constexpr int kLinesPerEight = kBytes ? 2 : 1;  // Of one panel.
  UNROLL for (int r = 0; r < kRows; ++r) {
    const Words start = splat_word(kBytes ? tile[r].int8_start : tile[r].int4_start);
    UNROLL for (int p = 0; p < kPanels; ++p) sums[r][p] = start;
  }
  KEEP_LOOP for (int k = 0; k < kGroupSize; k += 8, codes += 2 * kLinesPerEight * sizeof(Words)) {
    ahead.advance<kLinesPerEight * kPanels, kRows>();
    UNROLL for (int half = 0; half < 2; ++half) {
      Words weights[kPanels];
      UNROLL for (int p = 0; p < kPanels; ++p) {
        weights[p] =
            load_words(codes + ((kBytes ? 2 * half : 0) + first_panel + p) * sizeof(Words));
        if (!kBytes) weights[p] = weights[p] >> 4 * half & 0x0f0f0f0f;
      }
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Words x = splat_word(read<uint32_t>(tile[r].codes + k + 4 * half));
        UNROLL for (int at = 0; at < kPanels * kRegisters; ++at) {
          const int p = at / kRegisters, i = at % kRegisters;
          sums[r][p].r[i] = dot<kBytes>(sums[r][p].r[i], weights[p].r[i], x.r[i]);
        }
      }
      forget_memory();
    }
  }
  UNROLL for (int r = 0; r < kRows && !kBytes; ++r) {
    UNROLL for (int at = 0; at < kPanels * kRegisters; ++at) {
      WordRegister& sum = sums[r][at / kRegisters].r[at % kRegisters];
      sum = int4_finish(sum);
    }
  }
}

// The float sums are touched once a group, so they stay in `out`.
template <Format kFormat, int kRows, int kPanels>
NOINLINE void multiply_int_panels(const uint8_t* strip, int first_panel, const QuantizedGroup* tile,
                                  int depth, Lookahead& lookahead, float* out) {
  out += first_panel * kLanes;
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int p = 0; p < kPanels; ++p) store(out + r * kStripWidth + p * kLanes, splat(0));
  }
  Lookahead ahead = lookahead;
  for (const QuantizedGroup* end = tile + depth / kGroupSize * kRows; tile < end; tile += kRows) {
    Words sums[kRows][kPanels];
    if (first_panel == 0) ahead.advance<1, kRows>();  // For the scales.
    sum_group<kFormat == Format::kInt8>(strip + kScaleBytes, first_panel, tile, ahead, sums);
    Floats column_scales[kPanels];
    UNROLL for (int p = 0; p < kPanels; ++p) {
      column_scales[p] = load_weights<Format::kBf16>(strip, first_panel + p, 0);
    }
    UNROLL for (int r = 0; r < kRows; ++r) {
      const Floats row_scale = splat(tile[r].scale);
      UNROLL for (int p = 0; p < kPanels; ++p) {
        float* sum = out + r * kStripWidth + p * kLanes;
        store(sum, fma(from_signed(sums[r][p]), row_scale * column_scales[p], load(sum)));
      }
    }
    strip += kFormat == Format::kInt4 ? kInt4GroupBytes : kInt8GroupBytes;
  }
  lookahead = ahead;
}

template <Format kFormat>
INLINE void multiply_ints(const uint8_t* strip, const uint8_t* tile, int rows, int depth,
                          Lookahead& ahead, float* sums) {
  with_constant<kIntTileHeight>(rows, [&]<int kRows>() {
    constexpr int kPanels = kRows <= kTwoPanelHeight ? 2 : 1;
    UNROLL for (int panel = 0; panel < 2; panel += kPanels) {
      multiply_int_panels<kFormat, kRows, kPanels>(
          strip, panel, reinterpret_cast<const QuantizedGroup*>(tile), depth, ahead, sums);
    }
  });
}

// sums[rows, 32] = tile[rows, depth] * strip, with integer weights and activations.
//
// Order: a group's sum is an exact integer. Groups are folded in ascending order, each by
// sum = fma(integer, row scale * column scale, sum).

constexpr size_t kPairLookaheadBytes = 1024;

template <Format kFormat>
struct IntFormat;

template <>
struct IntFormat<Format::kInt16> {
  using Group = ShortGroup;
  static constexpr int kGroupBytes = kInt16GroupBytes;
  static INLINE uint32_t start(const Group&) { return 0; }
};

template <>
struct IntFormat<Format::kInt8> {
  using Group = ByteGroup;
  static constexpr int kGroupBytes = kInt8GroupBytes;
  static INLINE uint32_t start(const Group& group) { return group.int8_start; }
};

template <>
struct IntFormat<Format::kInt4> {
  using Group = ByteGroup;
  static constexpr int kGroupBytes = kInt4GroupBytes;
  static INLINE uint32_t start(const Group& group) { return group.int4_start; }
};

// Each row's word of codes, `stride` bytes apart, times every vector of weights.
template <Format kFormat, int kRows, int kVectors>
INLINE void add_dots(Words (&sums)[kRows][kVectors], const void* codes, size_t stride,
                     const Words (&weights)[kVectors]) {
  UNROLL for (int r = 0; r < kRows; ++r) {
    const Words x = splat_word(read<uint32_t>(static_cast<const uint8_t*>(codes) + r * stride));
    UNROLL for (int at = 0; at < kVectors * kRegisters; ++at) {
      const int v = at / kRegisters, i = at % kRegisters;
      sums[r][v].r[i] = dot<kFormat>(sums[r][v].r[i], weights[v].r[i], x.r[i]);
    }
  }
  forget_memory();
}

// The exact sums of one group, with the tile in registers. A turn takes two words of each row.
// Panels past the second belong to another strip, `apart` bytes on.
template <Format kFormat, class Group, int kRows, int kPanels>
INLINE void sum_group(const uint8_t* codes, int first_panel, size_t apart, const Group* tile,
                      Lookahead& ahead, Words (&sums)[kRows][kPanels]) {
  constexpr bool kNibbles = kFormat == Format::kInt4;
  constexpr int kLinesPerTurn = kNibbles ? 1 : 2;  // Of one panel.
  UNROLL for (int r = 0; r < kRows; ++r) {
    const Words start = splat_word(IntFormat<kFormat>::start(tile[r]));
    UNROLL for (int p = 0; p < kPanels; ++p) sums[r][p] = start;
  }
  KEEP_LOOP for (size_t k = 0; k < sizeof(tile->codes); k += 8) {
    if constexpr (kPanels <= 2) {
      ahead.advance<kLinesPerTurn * kPanels, kRows>();
    } else if constexpr (kFormat != Format::kInt16) {  // Which is a fifth faster without.
      UNROLL for (int i = 0; i < 4 * kLinesPerTurn; ++i) {
        prefetch(uintptr_t(codes) + i % 2 * apart + i / 2 * sizeof(Words) + kPairLookaheadBytes);
      }
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      Words weights[kPanels];
      UNROLL for (int p = 0; p < kPanels; ++p) {
        const int line = (kNibbles ? 0 : 2 * half) + first_panel + p % 2;
        weights[p] = load_words(codes + p / 2 * apart + line * sizeof(Words));
        if (kNibbles) weights[p] = weights[p] >> 4 * half & 0x0f0f0f0f;
      }
      add_dots<kFormat>(sums, reinterpret_cast<const uint8_t*>(tile->codes) + k + 4 * half,
                        sizeof(Group), weights);
    }
    codes += 2 * kLinesPerTurn * sizeof(Words);
  }
  UNROLL for (int r = 0; r < (kNibbles ? kRows : 0); ++r) {
    UNROLL for (int at = 0; at < kPanels * kRegisters; ++at) {
      WordRegister& sum = sums[r][at / kRegisters].r[at % kRegisters];
      sum = int4_finish(sum);
    }
  }
}

// The float sums are touched once a group, so they stay in `out`.
template <Format kFormat, int kRows, int kPanels, class Group>
NOINLINE void multiply_int_panels(const uint8_t* strip, int first_panel, size_t apart,
                                  const Group* tile, int depth, Lookahead& lookahead, float* out) {
  out += first_panel * kLanes;
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int p = 0; p < kPanels; ++p) store(out + r * kStripWidth + p * kLanes, splat(0));
  }
  Lookahead ahead = lookahead;
  for (const Group* end = tile + depth / kGroupSize * kRows; tile < end; tile += kRows) {
    Words sums[kRows][kPanels];
    if (first_panel == 0 && kPanels <= 2) ahead.advance<1, kRows>();  // For the scales.
    sum_group<kFormat>(strip + kScaleBytes, first_panel, apart, tile, ahead, sums);
    Floats column_scales[kPanels];
    UNROLL for (int p = 0; p < kPanels; ++p) {
      column_scales[p] = load_weights<Format::kBf16>(strip + p / 2 * apart, first_panel + p % 2, 0);
    }
    UNROLL for (int r = 0; r < kRows; ++r) {
      const Floats row_scale = splat(tile[r].scale);
      UNROLL for (int p = 0; p < kPanels; ++p) {
        float* sum = out + r * kStripWidth + p * kLanes;
        store(sum, fma(from_signed(sums[r][p]), row_scale * column_scales[p], load(sum)));
      }
    }
    strip += IntFormat<kFormat>::kGroupBytes;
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
          strip, panel, 0, reinterpret_cast<const typename IntFormat<kFormat>::Group*>(tile), depth,
          ahead, sums);
    }
  });
}

// sums[rows, 32] = tile[rows, depth] * strip, in our own integer formats.
//
// Order: a group's sum is an exact integer. Groups are folded in ascending order, each by
// sum = fma(integer, row scale * column scale, sum).
//
// A group's scales are 16 words of two bf16 values, the first panel's in the low half.

template <Format kFormat>
constexpr Dot kDotOf = kInfo<kFormat>.bits == 16 ? Dot::kShorts
                       : kInfo<kFormat>.center   ? Dot::kSmall
                                                 : Dot::kBytes;

template <Format kFormat>
INLINE uint32_t start_of(const ShortGroup&) {
  return 0;
}

template <Format kFormat>
INLINE uint32_t start_of(const RotatedGroup& group) {
  return kFormat == Format::kInt4 ? group.int4_start : group.int8_start;
}

template <Format kFormat>
INLINE auto groups_of(const uint8_t* tile) {
  if constexpr (kInfo<kFormat>.rows == RowType::kShorts) {
    return reinterpret_cast<const ShortGroup*>(tile);
  } else {
    return reinterpret_cast<const RotatedGroup*>(tile);
  }
}

// The exact sums, from what `dot` has added up.
template <Dot kDot>
INLINE Floats finish_dots(Words sums) {
  if constexpr (kDot == Dot::kSmall) {
    UNROLL for (int i = 0; i < kRegisters; ++i) sums.r[i] = small_finish(sums.r[i]);
  }
  return from_signed(sums);
}

// Stands in for a Lookahead while GEMV reads two strips, `apart` bytes from each other.
struct PairLookahead {
  static constexpr size_t kDistance = 1024;
  size_t apart;
};

template <Format kFormat, int kRows, int kPanels>
INLINE void prefetch_turn(Lookahead& ahead, const uint8_t*) {
  ahead.advance<(kFormat == Format::kInt4 ? 1 : 2) * kPanels, kRows>();
}

// int16 skips this prefetch: it runs a fifth faster without it.
template <Format kFormat, int kRows, int kPanels>
INLINE void prefetch_turn(PairLookahead& ahead, const uint8_t* codes) {
  constexpr int kLines = kFormat == Format::kInt16 ? 0 : kInfo<kFormat>.bits;
  UNROLL for (int i = 0; i < kLines; ++i) {
    prefetch(uintptr_t(codes) + i % 2 * ahead.apart + i / 2 * sizeof(Words) + ahead.kDistance);
  }
}

template <int kRows>
INLINE void prefetch_scales(Lookahead& ahead) {
  ahead.advance<1, kRows>();
}

template <int kRows>
INLINE void prefetch_scales(PairLookahead&) {}

INLINE size_t second_strip(const Lookahead&) { return 0; }
INLINE size_t second_strip(const PairLookahead& ahead) { return ahead.apart; }

// Each row's word of codes, `stride` bytes apart, times every vector of weights.
template <Dot kDot, int kRows, int kVectors>
INLINE void add_dots(Words (&sums)[kRows][kVectors], const void* codes, size_t stride,
                     const Words (&weights)[kVectors]) {
  UNROLL for (int r = 0; r < kRows; ++r) {
    const Words x = splat_word(read<uint32_t>(static_cast<const uint8_t*>(codes) + r * stride));
    UNROLL for (int at = 0; at < kVectors * kRegisters; ++at) {
      const int v = at / kRegisters, i = at % kRegisters;
      sums[r][v].r[i] = dot<kDot>(sums[r][v].r[i], weights[v].r[i], x.r[i]);
    }
  }
  forget_memory();
}

// The dots of one group, with the tile in registers. A turn takes two words of each row.
// Panels past the second belong to the second strip.
template <Format kFormat, class Group, class Ahead, int kRows, int kPanels>
INLINE void sum_group(const uint8_t* codes, int first_panel, const Group* tile, Ahead& ahead,
                      Words (&sums)[kRows][kPanels]) {
  constexpr bool kNibbles = kInfo<kFormat>.bits == 4;
  UNROLL for (int r = 0; r < kRows; ++r) {
    const Words start = splat_word(start_of<kFormat>(tile[r]));
    UNROLL for (int p = 0; p < kPanels; ++p) sums[r][p] = start;
  }
  KEEP_LOOP for (size_t k = 0; k < sizeof(tile->codes); k += 8) {
    prefetch_turn<kFormat, kRows, kPanels>(ahead, codes);
    UNROLL for (int half = 0; half < 2; ++half) {
      Words weights[kPanels];
      UNROLL for (int p = 0; p < kPanels; ++p) {
        const int vector = (kNibbles ? 0 : 2 * half) + first_panel + p % 2;
        weights[p] = load_words(codes + p / 2 * second_strip(ahead) + vector * sizeof(Words));
        if (kNibbles) weights[p] = weights[p] >> 4 * half & 0x0f0f0f0f;
      }
      add_dots<kDotOf<kFormat>>(sums, reinterpret_cast<const uint8_t*>(tile->codes) + k + 4 * half,
                                sizeof(Group), weights);
    }
    codes += (kNibbles ? 1 : 2) * kLineBytes;
  }
}

// The float sums are touched once a group, so they stay in `out`.
template <Format kFormat, int kRows, int kPanels, class Group, class Ahead>
NOINLINE void int_panels(const uint8_t* strip, int first_panel, const Group* tile, int depth,
                         Ahead& lookahead, float* out) {
  out += first_panel * kLanes;
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int p = 0; p < kPanels; ++p) store(out + r * kStripWidth + p * kLanes, splat(0));
  }
  Ahead ahead = lookahead;
  for (const Group* end = tile + depth / kGroupSize * kRows; tile < end; tile += kRows) {
    Words sums[kRows][kPanels];
    if (first_panel == 0) prefetch_scales<kRows>(ahead);
    sum_group<kFormat>(strip + kScaleBytes, first_panel, tile, ahead, sums);
    Floats column_scales[kPanels];
    UNROLL for (int p = 0; p < kPanels; ++p) {
      column_scales[p] =
          load_weights<Format::kBf16>(strip + p / 2 * second_strip(ahead), first_panel + p % 2, 0);
    }
    UNROLL for (int r = 0; r < kRows; ++r) {
      const Floats row_scale = splat(tile[r].scale);
      UNROLL for (int p = 0; p < kPanels; ++p) {
        float* sum = out + r * kStripWidth + p * kLanes;
        const Floats exact = finish_dots<kDotOf<kFormat>>(sums[r][p]);
        store(sum, fma(exact, row_scale * column_scales[p], load(sum)));
      }
    }
    strip += kInfo<kFormat>.block_bytes;
  }
  lookahead = ahead;
}

template <Format kFormat>
INLINE void int_tile(const uint8_t* strip, const uint8_t* tile, int rows, int depth,
                     Lookahead& ahead, float* sums) {
  with_constant<kIntTileHeight>(rows, [&]<int kRows>() {
    constexpr int kPanels = kRows <= kTwoPanelHeight ? 2 : 1;
    UNROLL for (int panel = 0; panel < 2; panel += kPanels) {
      int_panels<kFormat, kRows, kPanels>(strip, panel, groups_of<kFormat>(tile), depth, ahead,
                                          sums);
    }
  });
}

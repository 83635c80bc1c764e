// sums[rows, 32] = tile[rows, depth] * strip, with 16- or 32-bit weights and fp32 activations.
//
// Order: each sum starts at zero and takes one fused multiply-add per input, ascending. Lanes
// hold different columns and are never added together, so neither the tile's height nor the
// other rows nor the thread count can change a bit.

// How far a lone row or tile reads ahead.
constexpr size_t kLookaheadBytes = 8192;

// Prefetches the weights that will be needed next, at the pace of the current tile.
struct Lookahead {
  uintptr_t address;
  size_t bytes_per_line;  // Under 64 when several tiles share the walk.
  bool bypass_cache;

  template <int kLines, int kRows>
  INLINE void advance() {
    if (kRows == 1 && bypass_cache) {
      UNROLL for (int line = 0; line < kLines; ++line) prefetch_once(address + 64 * line);
    } else {
      UNROLL for (int line = 0; line < kLines; ++line) prefetch(address + 64 * line);
    }
    address += kLines * bytes_per_line;
  }
};

template <Format kFormat>
constexpr int kBytesPerInput = kStripWidth * kInfo<kFormat>.bits / 8;

template <Format kFormat>
INLINE Floats load_weights(const uint8_t* strip, int input, int panel) {
  if constexpr (kFormat == Format::kBf16) {
    const Words pair = load_words(strip + (input / 2 * 2 + panel) * sizeof(Words));
    return input % 2 ? high_bf16(pair) : low_bf16(pair);
  } else if constexpr (kFormat == Format::kF16) {
    return load_halves(reinterpret_cast<const uint16_t*>(strip) + (input * 2 + panel) * kLanes);
  } else {
    return load(reinterpret_cast<const float*>(strip) + (input * 2 + panel) * kLanes);
  }
}

template <Format kFormat, int kRows, int kPanels>
NOINLINE void float_panels(const uint8_t* strip, int first_panel, const float* tile, int depth,
                           Lookahead& lookahead, float* out) {
  Floats sums[kRows][kPanels];
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int p = 0; p < kPanels; ++p) sums[r][p] = splat(0);
  }
  Lookahead ahead = lookahead;
  strip += first_panel * (kFormat == Format::kF16 ? sizeof(Floats) / 2 : sizeof(Floats));
  for (const float* end = tile + depth * kRows; tile < end; tile += kLanes * (kRows - 1)) {
    KEEP_LOOP for (const float* stop = tile + kLanes; tile < stop; tile += 2) {
      ahead.advance<kBytesPerInput<kFormat> * kPanels / 64, kRows>();
      UNROLL for (int k = 0; k < 2; ++k) {
        Floats weights[kPanels];
        UNROLL for (int p = 0; p < kPanels; ++p) weights[p] = load_weights<kFormat>(strip, k, p);
        UNROLL for (int r = 0; r < kRows; ++r) {
          const Floats x = splat(tile[r * kLanes + k]);
          UNROLL for (int at = 0; at < kPanels * kRegisters; ++at) {
            const int p = at / kRegisters, i = at % kRegisters;
            add_product(sums[r][p].r[i], x.r[i], weights[p].r[i]);
          }
        }
        forget_memory();
      }
      strip += 2 * kBytesPerInput<kFormat>;
    }
  }
  lookahead = ahead;
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int p = 0; p < kPanels; ++p) {
      store(out + r * kStripWidth + (first_panel + p) * kLanes, sums[r][p]);
    }
  }
}

template <Format kFormat>
NOINLINE void float_tile(const uint8_t* strip, const uint8_t* tile, int rows, int depth,
                         Lookahead& ahead, float* sums) {
  with_constant<kFloatTileHeight>(rows, [&]<int kRows>() {
    constexpr int kPanels = kRows <= kTwoPanelHeight ? 2 : 1;
    for (int panel = 0; panel < 2; panel += kPanels) {
      float_panels<kFormat, kRows, kPanels>(strip, panel, reinterpret_cast<const float*>(tile),
                                            depth, ahead, sums);
    }
  });
}

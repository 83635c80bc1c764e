// GEMM for the few rows of one tile, as when drafts are checked. Like GEMV, it unpacks in registers
// while the weights stream past, since so few rows do not repay a copy. Each format keeps its
// order.

template <Format kFormat, int kRows>
NOINLINE void twins_few(const uint8_t* strip, const MatmulTask& task, float* out) {
  using Scales = TwinScalesOf<kFormat>;
  constexpr FormatInfo kThis = kInfo<kFormat>;
  constexpr int kTwinBytes = Scales::kSize / kUnitSize * kUnitBytes<kFormat>;
  const Hints hints = task.hints;
  alignas(64) float parts[2][kRows][1][kLanes] = {};
  asm volatile("" ::"r"(parts) : "memory");  // They must not take registers from the products.
  const auto* tile = reinterpret_cast<const TwinGroups<Scales::kSize>*>(task.tiles);
  for (const auto* end = tile + task.depth / Scales::kSize * kRows; tile < end;
       strip += kThis.block_bytes) {
    Scales scales;
    read_ahead<kFormat, kThis.header_bytes, 1>(strip, hints);
    load_twin_scales<kFormat>(strip, scales);
    KEEP_LOOP for (int twin = 0; twin < Scales::kTwins; ++twin, tile += kRows) {
      const uint8_t* codes = strip + kThis.header_bytes + twin * kTwinBytes;
      KEEP_LOOP for (int panel = 0; panel < 2; ++panel) {
        read_ahead<kFormat, kTwinBytes / 2, 1>(codes + panel * kTwinBytes / 2, hints);
        Words dots[kRows][1];
        multiply_twins<!kThis.has_minimum, true>(
            dots, tile, [&](int word, int) __attribute__((always_inline)) {
              const uint8_t* unit = codes + word / kUnitQuads * kUnitBytes<kFormat>;
              return load_operand<kFormat>(unit, panel, word % kUnitQuads);
            });
        const Words multipliers = load_words(scales.multipliers[twin][panel]);
        UNROLL for (int r = 0; r < kRows; ++r) {
          float* part = parts[panel][r][0];
          store(part, fold_twins(load(part), dots[r][0], multipliers, tile[r].scale));
          forget_memory();
        }
      }
    }
    KEEP_LOOP for (int panel = 0; panel < 2; ++panel) {
      fold_block(out + panel * kLanes, parts[panel], tile - Scales::kTwins * kRows, scales, panel);
    }
  }
}

template <Format kFormat, int kRows>
NOINLINE void quads_few(const uint8_t* strip, const MatmulTask& task, float* out) {
  constexpr FormatInfo kThis = kInfo<kFormat>;
  static_assert(kThis.group_size == kUnitSize);
  const Hints hints = task.hints;
  const auto* tile = reinterpret_cast<const QuadGroup<kUnitSize>*>(task.tiles);
  for (const auto* end = tile + task.depth / kUnitSize * kRows; tile < end;
       strip += kThis.block_bytes) {
    BlockScales<kFormat> block;
    read_ahead<kFormat, kThis.header_bytes, 1>(strip, hints);
    load_scales(strip, block);
    KEEP_LOOP for (int u = 0; u < kThis.block_size / kUnitSize; ++u, tile += kRows) {
      const uint8_t* unit = strip + kThis.header_bytes + u * kUnitBytes<kFormat>;
      KEEP_LOOP for (int panel = 0; panel < 2; ++panel) {
        read_ahead<kFormat, kUnitBytes<kFormat> / 2, 1>(unit + panel * kUnitBytes<kFormat> / 2,
                                                        hints);
        Words dots[kRows][1];
        UNROLL for (int r = 0; r < kRows; ++r) dots[r][0] = splat_word(tile[r].start);
        UNROLL for (int step = 0; step < kUnitSize / 8; ++step) {
          const Words weights[2][1] = {{load_operand<kFormat>(unit, panel, 2 * step)},
                                       {load_operand<kFormat>(unit, panel, 2 * step + 1)}};
          add_quads(dots, tile, step, weights);
        }
        const Floats scale = load(block.scales[u][panel]);
        UNROLL for (int r = 0; r < kRows; ++r) {
          float* sum = out + r * kStripWidth + panel * kLanes;
          store(sum, fold_exact(load(sum), dots[r][0], tile[r].scale, scale));
        }
      }
    }
  }
}

// It walks a strip as `int_row` does.
template <Format kFormat, int kRows>
NOINLINE void int_few(const uint8_t* strip, const MatmulTask& task, float* out) {
  constexpr FormatInfo kThis = kInfo<kFormat>;
  constexpr GroupKind kKind = kKindOf<kFormat>;
  constexpr int kPanels = kRegisters == 1 ? 2 : 1, kWords = kKind.size / 4;
  constexpr int kSliceSize = kKind.size > kUnitSize ? kKind.size : kUnitSize;
  constexpr int kSliceGroups = kSliceSize / kKind.size;
  constexpr int kCount = kWords < kUnitQuads ? kWords : kUnitQuads;
  constexpr int kSliceBytes = kSliceSize / kUnitSize * kUnitBytes<kFormat>;
  static_assert(kKind.dot != Dot::kShorts && (kThis.sub_bits || !kKind.has_offset));
  const Hints hints = task.hints;
  const auto* tile = reinterpret_cast<const RowGroup<kKind>*>(task.tiles);
  for (const auto* end = tile + task.depth / kKind.size * kRows; tile < end;
       strip += kThis.block_bytes) {
    read_ahead<kFormat, kThis.header_bytes, 1>(strip, hints);
    BlockScales<kFormat> block;
    if constexpr (kThis.sub_bits > 0) load_scales(strip, block);
    KEEP_LOOP for (int slice = 0; slice < kThis.block_size / kSliceSize;
                   ++slice, tile += kSliceGroups * kRows) {
      const uint8_t* codes = strip + kThis.header_bytes + slice * kSliceBytes;
      KEEP_LOOP for (int panel = 0; panel < 2; panel += kPanels) {
        read_ahead<kFormat, kSliceBytes * kPanels / 2, 1>(codes + panel * kSliceBytes / 2, hints);
        UNROLL for (int g = 0; g < kSliceGroups; ++g) {
          const auto* rows = tile + g * kRows;
          Words dots[kRows][kPanels];
          for_each_sum<kRows, kPanels>(
              [&](int r, int p) __attribute__((always_inline)) { dots[r][p] = start_of(rows[r]); });
          KEEP_LOOP for (int first = 0; first < kWords; first += kUnitQuads) {
            const uint8_t* unit = codes + first / kUnitQuads * kUnitBytes<kFormat>;
            UNROLL for (int q = 0; q < kCount; ++q) {
              Words weights[kPanels];
              UNROLL for (int p = 0; p < kPanels; ++p) {
                weights[p] = load_operand<kFormat>(unit, panel + p, g * kWords + q);
              }
              add_dots<kKind.dot>(dots, rows->codes + 4 * (first + q), sizeof(*rows), weights);
            }
          }
          UNROLL for (int p = 0; p < kPanels; ++p) {
            const int group = slice * kSliceGroups + g, own = panel + p;
            const Floats scale =
                kThis.sub_bits ? load(block.scales[group][own]) : load_scale<kFormat>(strip, own);
            const Floats offset = kKind.has_offset
                                      ? offset_of<kFormat>(scale, load(block.minimums[group][own]))
                                      : splat(0);
            UNROLL for (int r = 0; r < kRows; ++r) {
              float* sum = out + r * kStripWidth + own * kLanes;
              store(sum, fold_group<kKind>(load(sum), dots[r][p], rows[r], scale, offset));
            }
          }
        }
      }
    }
  }
}

// On AVX2, 5 rows x 1 panel: 10 sums, 2 weights, a broadcast, a product and a mask.
template <Format kFormat>
constexpr int kMostFewRows = kInfo<kFormat>.narrow == Narrow::kQuads ? kQuadTileHeight
                             : kRegisters == 1                       ? kIntTileHeight
                                                                     : 5;

template <Format kFormat>
INLINE bool has_few_rows(const MatmulTask& task) {
  return task.num_rows > 1 && task.num_rows <= smaller(kMostFewRows<kFormat>, task.tile_height);
}

template <Format kFormat>
NOINLINE void few_gemm(const MatmulTask& task) {
  alignas(64) float sums[kMostFewRows<kFormat> * kStripWidth];
  for (int s = 0; s < task.num_strips; ++s) {
    const uint8_t* strip = task.strips + s * task.strip_bytes;
    for (int at = 0; at < 2 * task.num_rows; ++at) store(sums + at * kLanes, splat(0));
    with_constant<kMostFewRows<kFormat> - 1>(task.num_rows - 1, [&]<int kMore>() {
      if constexpr (kInfo<kFormat>.narrow == Narrow::kTwins) {
        twins_few<kFormat, 1 + kMore>(strip, task, sums);
      } else if constexpr (kInfo<kFormat>.narrow == Narrow::kQuads) {
        quads_few<kFormat, 1 + kMore>(strip, task, sums);
      } else {
        int_few<kFormat, 1 + kMore>(strip, task, sums);
      }
    });
    finish_tile(task, 0, task.num_rows, task.first_strip + s, sums);
  }
}

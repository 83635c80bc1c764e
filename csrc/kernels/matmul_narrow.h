// GEMV and the tiles of GEMM for the narrow formats, which `Narrow` describes.
//
// Order, with quads: a group's sum of value * code * multiplier is an exact integer. Groups are
// folded in ascending order, each by sum = fma(integer, row scale * column scale, sum).
//
// Order, with twins: a twin's sum of value * code * sub-scale is an exact integer. A block's twins
// are folded in ascending order, by part = fma(integer, row scale, part). Blocks then ascend, each
// by sum = fma(part, column scale, sum), and for each group sum = fma(row total, column minimum,
// sum).

template <int kRows, int kVectors, class Body>
INLINE void for_each_sum(const Body& body) {
  UNROLL for (int r = 0; r < kRows; ++r) { UNROLL for (int v = 0; v < kVectors; ++v) body(r, v); }
}

INLINE Floats fold_exact(Floats sum, Words exact, float row_scale, Floats scale) {
  return fma(from_signed(exact), splat(row_scale) * scale, sum);
}

// Adds step `step` of a group: two words of each row, which hold two quads.
template <int kRows, int kVectors, int kSize>
INLINE void add_quads(Words (&sums)[kRows][kVectors], const QuadGroup<kSize>* tile, int step,
                      const Words (&weights)[2][kVectors]) {
  UNROLL for (int r = 0; r < kRows; ++r) {
    const Words first = splat_word(read<uint32_t>(tile[r].codes + 8 * step));
    Words halves[1][kVectors];
    UNROLL for (int at = 0; at < kVectors * kRegisters; ++at) {
      const int v = at / kRegisters, i = at % kRegisters;
      halves[0][v].r[i] = byte_pairs(weights[0][v].r[i], first.r[i]);
    }
    add_dots<Dot::kHalves>(halves, tile[r].codes + 8 * step + 4, 0, weights[1]);
    Words own[1][kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) own[0][v] = sums[r][v];
    add_dots<Dot::kShorts>(own, tile[r].multipliers + step, 0, halves[0]);
    UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = own[0][v];
  }
}

// Sets each half of `sums` to its group's exact sum. `operand(word, vector)` gives the weights.
template <bool kHasZero, bool kUnrolled, int kRows, int kVectors, int kSize, class Operand>
INLINE void multiply_twins(Words (&sums)[kRows][kVectors], const TwinGroups<kSize>* tile,
                           const Operand& operand) {
  const auto add_word = [&](int word) __attribute__((always_inline)) {
    Words weights[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) weights[v] = operand(word, v);
    add_dots<Dot::kHalves>(sums, tile->codes + 4 * word, sizeof(*tile), weights);
  };
  for_each_sum<kRows, kVectors>([&](int r, int v) __attribute__((always_inline)) {
    if constexpr (kHasZero) {
      sums[r][v] = splat_word(tile[r].start);
    } else {
      const Words weights = operand(0, v), x = splat_word(read<uint32_t>(tile[r].codes));
      UNROLL for (int i = 0; i < kRegisters; ++i) sums[r][v].r[i] =
          byte_pairs(weights.r[i], x.r[i]);
    }
  });
  constexpr int kFirst = !kHasZero, kCount = kSize / 4 - kFirst;
  constexpr int kAtOnce = kUnrolled ? kCount : kCount % 3 == 0 ? 3 : kCount % 2 == 0 ? 2 : kCount;
  KEEP_LOOP for (int first = kFirst; first < kSize / 4; first += kAtOnce) {
    UNROLL for (int word = 0; word < kAtOnce; ++word) add_word(first + word);
  }
}

INLINE Floats fold_twins(Floats part, Words halves, Words multipliers, float row_scale) {
  UNROLL for (int i = 0; i < kRegisters; ++i) halves.r[i] =
      short_pairs(halves.r[i], multipliers.r[i]);
  return fma(from_signed(halves), splat(row_scale), part);
}

// What a block of twins has beside its codes, for each column.
template <int kGroupsInBlock, bool kWithMinimum>
struct alignas(64) TwinScales {
  static constexpr int kGroups = kGroupsInBlock, kTwins = kGroups / 2, kSize = 256 / kTwins;
  static constexpr bool kHasMinimum = kWithMinimum;

  float scale[2][kLanes];
  uint8_t multipliers[kTwins][2][sizeof(Words)];  // A sub-scale in each half.
  float minimums[kHasMinimum ? kGroups : 1][2][kLanes];
};

template <Format kFormat>
using TwinScalesOf = TwinScales<kBlockGroups<kFormat>, kInfo<kFormat>.has_minimum>;

template <Format kFormat>
NOINLINE void load_twin_scales(const uint8_t* block, TwinScalesOf<kFormat>& out) {
  constexpr FormatInfo kThis = kInfo<kFormat>;
  constexpr int kGroups = kBlockGroups<kFormat>;
  static_assert(kThis.block_size == 256 && kThis.has_minimum == (kThis.zero == 0));
  KEEP_LOOP for (int panel = 0; panel < 2; ++panel) {
    const uint8_t* streams = block + kThis.scale_bytes + panel * sizeof(Words);
    const auto field = [&](int index) { return load_field<kThis.sub_bits>(streams, index); };
    store(out.scale[panel], load_scale<kFormat>(block, panel));
    UNROLL for (int twin = 0; twin < kGroups / 2; ++twin) {
      Words both = field(2 * twin) | field(2 * twin + 1) << 16;
      // The top bit of each half stops a borrow from leaving it.
      if (kThis.sub_zero)
        both = (both + splat_word((0x8000 - kThis.sub_zero) * 0x10001)) ^ 0x80008000;
      store(out.multipliers[twin][panel], both);
    }
    if constexpr (kThis.has_minimum) {
      const Floats minimum = load_scale<kFormat>(block + kScaleBytes, panel);
      UNROLL for (int group = 0; group < kGroups; ++group) {
        store(out.minimums[group][panel], minimum * from_signed(field(kGroups + group)));
      }
    }
  }
}

// Adds a block to the sums, and leaves its parts zero for the next.
template <int kRows, int kPanels, class Scales>
INLINE void fold_block(float* out, float (&parts)[kRows][kPanels][kLanes],
                       const TwinGroups<Scales::kSize>* tile, const Scales& scales,
                       int first_panel) {
  Floats sums[kRows][kPanels];
  for_each_sum<kRows, kPanels>([&](int r, int p) __attribute__((always_inline)) {
    sums[r][p] = fma(load(parts[r][p]), load(scales.scale[first_panel + p]),
                     load(out + r * kStripWidth + p * kLanes));
    store(parts[r][p], splat(0));
    forget_memory();
  });
  KEEP_LOOP for (int twin = 0; twin < Scales::kTwins && Scales::kHasMinimum;
                 ++twin, tile += kRows) {
    UNROLL for (int half = 0; half < 2; ++half) {
      Floats minimums[kPanels];
      UNROLL for (int p = 0; p < kPanels; ++p) {
        minimums[p] = load(scales.minimums[2 * twin + half][first_panel + p]);
      }
      for_each_sum<kRows, kPanels>([&](int r, int p) __attribute__((always_inline)) {
        const Floats total = splat(tile[r].totals[half]);
        UNROLL for (int i = 0; i < kRegisters; ++i) {
          add_product(sums[r][p].r[i], total.r[i], minimums[p].r[i]);
        }
      });
    }
  }
  for_each_sum<kRows, kPanels>([&](int r, int p) __attribute__((always_inline)) {
    store(out + r * kStripWidth + p * kLanes, sums[r][p]);
  });
}

// GEMV, which walks its strips as `int_row` does.

template <Format kFormat, int kBytes, int kShares>
INLINE void read_share_ahead(const uint8_t* from, int share, Hints hints) {
  read_ahead<kFormat, kBytes / kShares>(from + share * (kBytes / kShares), hints);
}

template <Format kFormat>
NOINLINE void quads_row(const uint8_t* strip, int count, size_t apart, const MatmulTask& task,
                        float* out) {
  constexpr FormatInfo kThis = kInfo<kFormat>;
  constexpr int kUnitGroups = kUnitSize / kThis.group_size, kSteps = kThis.group_size / 8;
  if (kGemvStrips == 1) count = 1;
  const Hints hints = task.hints;
  UNROLL for (int p = 0; p < 2 * kGemvStrips; ++p) store(out + p * kLanes, splat(0));
  const auto* row = reinterpret_cast<const QuadGroup<kThis.group_size>*>(task.tiles);
  for (const auto* end = row + task.depth / kThis.group_size; row < end;
       strip += kThis.block_bytes) {
    BlockScales<kFormat> blocks[kGemvStrips];
    KEEP_LOOP for (int s = 0; s < count; ++s) {
      read_ahead<kFormat, kThis.header_bytes>(strip + s * apart, hints);
      load_scales(strip + s * apart, blocks[s]);
    }
    KEEP_LOOP for (int u = 0; u < kThis.block_size / kUnitSize; ++u, row += kUnitGroups) {
      KEEP_LOOP for (int s = 0; s < count; ++s) {
        const uint8_t* unit = strip + s * apart + kThis.header_bytes + u * kUnitBytes<kFormat>;
        UNROLL for (int g = 0; g < kUnitGroups; ++g) {
          Words dots[1][2] = {{splat_word(row[g].start), splat_word(row[g].start)}};
          UNROLL for (int step = 0; step < kSteps; ++step) {
            const int word = 2 * (g * kSteps + step);
            read_share_ahead<kFormat, kUnitBytes<kFormat>, kUnitQuads / 2>(unit, word / 2, hints);
            Words weights[2][2];
            for_each_sum<2, 2>([&](int next, int p) __attribute__((always_inline)) {
              weights[next][p] = load_operand<kFormat>(unit, p, word + next);
            });
            add_quads(dots, row + g, step, weights);
          }
          UNROLL for (int p = 0; p < 2; ++p) {
            float* sum = out + (2 * s + p) * kLanes;
            const Floats scale = load(blocks[s].scales[u * kUnitGroups + g][p]);
            store(sum, fold_exact(load(sum), dots[0][p], row[g].scale, scale));
          }
        }
      }
    }
  }
}

template <Format kFormat>
NOINLINE void twins_row(const uint8_t* strip, int count, size_t apart, const MatmulTask& task,
                        float* out) {
  using Scales = TwinScalesOf<kFormat>;
  constexpr FormatInfo kThis = kInfo<kFormat>;
  constexpr int kTwinBytes = Scales::kSize / kUnitSize * kUnitBytes<kFormat>;
  if (kGemvStrips == 1) count = 1;
  const Hints hints = task.hints;
  UNROLL for (int p = 0; p < 2 * kGemvStrips; ++p) store(out + p * kLanes, splat(0));
  alignas(64) float parts[kGemvStrips][1][2][kLanes] = {};
  const auto* row = reinterpret_cast<const TwinGroups<Scales::kSize>*>(task.tiles);
  for (const auto* end = row + task.depth / Scales::kSize; row < end; strip += kThis.block_bytes) {
    Scales blocks[kGemvStrips];
    KEEP_LOOP for (int s = 0; s < count; ++s) {
      read_ahead<kFormat, kThis.header_bytes>(strip + s * apart, hints);
      load_twin_scales<kFormat>(strip + s * apart, blocks[s]);
    }
    KEEP_LOOP for (int twin = 0; twin < Scales::kTwins; ++twin, ++row) {
      KEEP_LOOP for (int s = 0; s < count; ++s) {
        const uint8_t* codes = strip + s * apart + kThis.header_bytes + twin * kTwinBytes;
        Words dots[1][2];
        multiply_twins<!kThis.has_minimum, true>(
            dots, row, [&](int word, int p) __attribute__((always_inline)) {
              if (p == 0 && word % 4 == 0)
                read_share_ahead<kFormat, kTwinBytes, Scales::kSize / 16>(codes, word / 4, hints);
              const uint8_t* unit = codes + word / kUnitQuads * kUnitBytes<kFormat>;
              return load_operand<kFormat>(unit, p, word % kUnitQuads);
            });
        UNROLL for (int p = 0; p < 2; ++p) {
          const Words multipliers = load_words(blocks[s].multipliers[twin][p]);
          store(parts[s][0][p],
                fold_twins(load(parts[s][0][p]), dots[0][p], multipliers, row->scale));
        }
      }
    }
    KEEP_LOOP for (int s = 0; s < count; ++s) {
      fold_block(out + s * kStripWidth, parts[s], row - Scales::kTwins, blocks[s], 0);
    }
  }
}

// GEMM.

constexpr int kNarrowPanels = kRegisters == 1 ? 2 : 1;
// On AVX2, 4 rows x 1 panel: 8 sums, 4 weights and 4 products, in 16 registers.
constexpr int kQuadTileHeight = kRegisters > 1 && kIntTileHeight > 4 ? 4 : kIntTileHeight;

// Fetches a share of the next piece, and of the next tile's rows, for `kInputs` of a tile's inputs.
template <int kInputs, size_t kRowBytes>
INLINE void fetch_share(uintptr_t& ahead, uintptr_t ahead_step, uintptr_t next_rows, int panel) {
  const uintptr_t step = ahead_step * (kInputs / 8);
  prefetch(ahead);
  if (step > 64) [[unlikely]] {
    KEEP_LOOP for (uintptr_t at = 64; at < step; at += 64) prefetch(ahead + at);
  }
  ahead += step;
  UNROLL for (size_t at = 0; at < kRowBytes; at += 128 / kNarrowPanels) {
    __builtin_prefetch(reinterpret_cast<const void*>(next_rows + at + 64 * panel));
  }
}

template <int kRows>
INLINE void start_sums(const TileTask& task) {
  for (int at = 0; at < 2 * kRows && task.is_first; ++at) store(task.sums + at * kLanes, splat(0));
}

template <class Layout, int kRows>
NOINLINE void quad_panels(TileTask& task, int panel) {
  constexpr int kSize = Layout::kKind.size;
  float* out = task.sums + panel * kLanes;
  const auto* tile = reinterpret_cast<const QuadGroup<kSize>*>(task.rows);
  const uint8_t* group = task.piece;
  uintptr_t ahead = task.ahead;
  const uintptr_t ahead_step = task.ahead_step, to_next_rows = task.next_rows - uintptr_t(tile);
  for (const auto* end = tile + task.depth / kSize * kRows; tile < end;
       tile += kRows, group += Layout::kHeaderBytes + kSize / 4 * kLineBytes) {
    fetch_share<kSize, kRows * sizeof(*tile)>(ahead, ahead_step, uintptr_t(tile) + to_next_rows,
                                              panel);
    Words dots[kRows][kNarrowPanels];
    for_each_sum<kRows, kNarrowPanels>([&](int r, int p) __attribute__((always_inline)) {
      dots[r][p] = splat_word(tile[r].start);
    });
    KEEP_LOOP for (int step = 0; step < kSize / 8; ++step) {
      const uint8_t* slice = group + Layout::kHeaderBytes + step * Layout::kSliceBytes;
      Words weights[2][kNarrowPanels];
      for_each_sum<2, kNarrowPanels>([&](int word, int p) __attribute__((always_inline)) {
        weights[word][p] = Layout::operand(slice, panel + p, word);
      });
      add_quads(dots, tile, step, weights);
    }
    Floats scales[kNarrowPanels];
    UNROLL for (int p = 0; p < kNarrowPanels; ++p) scales[p] = Layout::scale(group, panel + p);
    for_each_sum<kRows, kNarrowPanels>([&](int r, int p) __attribute__((always_inline)) {
      float* sum = out + r * kStripWidth + p * kLanes;
      store(sum, fold_exact(load(sum), dots[r][p], tile[r].scale, scales[p]));
    });
  }
  task.ahead = ahead;
}

template <class Layout>
NOINLINE void quad_tile(TileTask& task, int rows) {
  with_constant<kQuadTileHeight>(rows, [&]<int kRows>() {
    start_sums<kRows>(task);
    for (int panel = 0; panel < 2; panel += kNarrowPanels) quad_panels<Layout, kRows>(task, panel);
  });
}

template <class Scales>
struct UnpackedTwins {
  Scales scales;
  uint8_t words[2][256 / 4][sizeof(Words)];  // By panel.
};

template <Format kFormat>
NOINLINE void unpack_twins(const uint8_t* block, int depth, uint8_t* piece) {
  auto* out = reinterpret_cast<UnpackedTwins<TwinScalesOf<kFormat>>*>(piece);
  static_assert(kPieceDepth / 256 * sizeof(*out) <= kPieceBytes);
  for (; depth > 0; depth -= 256, block += kInfo<kFormat>.block_bytes, ++out) {
    load_twin_scales<kFormat>(block, out->scales);
    KEEP_LOOP for (int at = 0; at < 2 * 256 / kUnitSize; ++at) {
      const int u = at / 2, panel = at % 2;
      const uint8_t* unit = block + kInfo<kFormat>.header_bytes + u * kUnitBytes<kFormat>;
      UNROLL for (int q = 0; q < kUnitQuads; q += 4) {
        Words words[4];
        UNROLL for (int i = 0; i < 4; ++i) words[i] = load_operand<kFormat>(unit, panel, q + i);
        UNROLL for (int i = 0; i < 4; ++i)
            store(out->words[panel][u * kUnitQuads + q + i], words[i]);
      }
    }
  }
}

template <class Scales, int kRows>
NOINLINE void twin_panels(TileTask& task, int panel) {
  constexpr int kSize = Scales::kSize;
  float* out = task.sums + panel * kLanes;
  const auto* tile = reinterpret_cast<const TwinGroups<kSize>*>(task.rows);
  alignas(64) float parts[kRows][kNarrowPanels][kLanes];
  asm volatile("" ::"r"(parts) : "memory");  // They must not take registers from the products.
  for_each_sum<kRows, kNarrowPanels>(
      [&](int r, int p) __attribute__((always_inline)) { store(parts[r][p], splat(0)); });
  const auto* block = reinterpret_cast<const UnpackedTwins<Scales>*>(task.piece);
  uintptr_t ahead = task.ahead;
  const uintptr_t ahead_step = task.ahead_step, to_next_rows = task.next_rows - uintptr_t(tile);
  for (const auto* end = block + task.depth / 256; block < end; ++block) {
    const Scales& scales = block->scales;
    KEEP_LOOP for (int twin = 0; twin < Scales::kTwins; ++twin, tile += kRows) {
      fetch_share<kSize, kRows * sizeof(*tile)>(ahead, ahead_step, uintptr_t(tile) + to_next_rows,
                                                panel);
      Words dots[kRows][kNarrowPanels];
      multiply_twins<!Scales::kHasMinimum, false>(
          dots, tile, [&](int word, int p) __attribute__((always_inline)) {
            return load_words(block->words[panel + p][twin * kSize / 4 + word]);
          });
      for_each_sum<kRows, kNarrowPanels>([&](int r, int p) __attribute__((always_inline)) {
        const Words multipliers = load_words(scales.multipliers[twin][panel + p]);
        store(parts[r][p], fold_twins(load(parts[r][p]), dots[r][p], multipliers, tile[r].scale));
        forget_memory();
      });
    }
    fold_block(out, parts, tile - Scales::kTwins * kRows, scales, panel);
  }
  task.ahead = ahead;
}

template <class Scales>
NOINLINE void twin_tile(TileTask& task, int rows) {
  with_constant<kIntTileHeight>(rows, [&]<int kRows>() {
    start_sums<kRows>(task);
    for (int panel = 0; panel < 2; panel += kNarrowPanels) twin_panels<Scales, kRows>(task, panel);
  });
}

template <Format kFormat>
INLINE void narrow_gemm(const MatmulTask& task) {
  if constexpr (kInfo<kFormat>.narrow == Narrow::kTwins) {
    int_gemm(task, twin_tile<TwinScalesOf<kFormat>>, unpack_twins<kFormat>);
  } else if constexpr (kInfo<kFormat>.bits == 8) {
    int_gemm(task, quad_tile<Packed<kFormat>>, nullptr);
  } else {
    int_gemm(task, quad_tile<Unpacked<kKindOf<kFormat>>>, unpack_piece<kFormat>);
  }
}

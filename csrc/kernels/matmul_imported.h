// sums[rows, 32] = tile[rows, depth] * strip, in the formats that files bring.
//
// Order: a group's sum of (value - center) * code is an exact integer. Groups are folded in
// ascending order, each by sum = fma(integer, row scale * column scale, sum) and then, if the
// format has minimums, by sum = fma(row total, column offset, sum).
//
// GEMV unpacks the codes in registers. GEMM unpacks a piece of the strip to bytes, once for all of
// its tiles, so that a few kernels serve every format.

// All that a tile needs to know of a format.
struct GroupKind {
  int size;
  Dot dot;
  bool has_offset;
};

template <Format kFormat>
constexpr GroupKind kKindOf{kInfo<kFormat>.group_size, kDotOf<kFormat>, kInfo<kFormat>.has_minimum};

// The weight whose value is the center.
template <Format kFormat>
INLINE Floats offset_of(Floats scale, Floats minimum) {
  static_assert(kInfo<kFormat>.has_minimum || kInfo<kFormat>.zero == kInfo<kFormat>.center);
  return fma(scale, splat(kInfo<kFormat>.center), minimum);
}

template <GroupKind kKind>
INLINE Floats fold_group(Floats sum, Words dots, const ByteGroup<kKind.size>& row, Floats scale,
                         Floats offset) {
  sum = fma(finish_dots<kKind.dot>(dots), splat(row.scale) * scale, sum);
  return kKind.has_offset ? fma(splat(row.total), offset, sum) : sum;
}

// One row times `count` strips, `apart` bytes from each other.
template <Format kFormat>
NOINLINE void imported_row(const uint8_t* strip, int count, size_t apart, const uint8_t* tile,
                           int depth, float* out) {
  constexpr FormatInfo kThis = kInfo<kFormat>;
  constexpr GroupKind kKind = kKindOf<kFormat>;
  constexpr int kQuads = kKind.size / 4, kUnitGroups = kUnitSize / kKind.size;
  constexpr size_t kDistance = 4096 / kGemvStrips;
  if (kGemvStrips == 1) count = 1;
  const auto prefetch_bytes = [](const uint8_t* from, int count) {
    UNROLL for (int at = 0; at < count; at += 64) prefetch(uintptr_t(from) + at + kDistance);
  };
  UNROLL for (int p = 0; p < 2 * kGemvStrips; ++p) store(out + p * kLanes, splat(0));
  const auto* row = reinterpret_cast<const ByteGroup<kKind.size>*>(tile);
  for (const auto* end = row + depth / kKind.size; row < end; strip += kThis.block_bytes) {
    BlockScales<kFormat> blocks[kGemvStrips];
    KEEP_LOOP for (int s = 0; s < count; ++s) {
      prefetch_bytes(strip + s * apart, kThis.header_bytes);
      load_scales(strip + s * apart, blocks[s]);
    }
    KEEP_LOOP for (int u = 0; u < kThis.block_size / kUnitSize; ++u, row += kUnitGroups) {
      KEEP_LOOP for (int s = 0; s < count; ++s) {
        const uint8_t* unit = strip + s * apart + kThis.header_bytes + u * kUnitBytes<kFormat>;
        prefetch_bytes(unit, kUnitBytes<kFormat>);
        UNROLL for (int g = 0; g < kUnitGroups; ++g) {
          Words dots[1][2] = {{splat_word(row[g].start), splat_word(row[g].start)}};
          UNROLL for (int q = 0; q < kQuads; ++q) {
            const Words weights[] = {load_quad<kFormat>(unit, 0, g * kQuads + q),
                                     load_quad<kFormat>(unit, 1, g * kQuads + q)};
            add_dots<kKind.dot>(dots, row[g].codes + 4 * q, 0, weights);
          }
          UNROLL for (int p = 0; p < 2; ++p) {
            const Floats scale = load(blocks[s].scales[u * kUnitGroups + g][p]);
            const Floats offset =
                offset_of<kFormat>(scale, load(blocks[s].minimums[u * kUnitGroups + g][p]));
            float* sum = out + (2 * s + p) * kLanes;
            store(sum, fold_group<kKind>(load(sum), dots[0][p], row[g], scale, offset));
          }
        }
      }
    }
  }
}

// The inputs that GEMM unpacks at a time. They stay in the first-level cache.
constexpr int kPieceDepth = 256;

template <GroupKind kKind>
struct alignas(64) UnpackedGroup {
  Words quads[kKind.size / 4][2];
  Floats scales[kKind.has_offset ? 2 : 1][2];  // The scales, then the offsets.
};

template <Format kFormat>
NOINLINE void unpack_piece(const uint8_t* block, int depth, UnpackedGroup<kKindOf<kFormat>>* out) {
  constexpr FormatInfo kThis = kInfo<kFormat>;
  constexpr int kQuads = kThis.group_size / 4, kUnitGroups = kUnitSize / kThis.group_size;
  for (; depth > 0; depth -= kThis.block_size, block += kThis.block_bytes) {
    BlockScales<kFormat> scales;
    load_scales(block, scales);
    KEEP_LOOP for (int u = 0; u < kThis.block_size / kUnitSize; ++u) {
      const uint8_t* unit = block + kThis.header_bytes + u * kUnitBytes<kFormat>;
      UNROLL for (int g = 0; g < kUnitGroups; ++g, ++out) {
        UNROLL for (int p = 0; p < 2; ++p) {
          Words quads[kQuads];
          UNROLL for (int q = 0; q < kQuads; ++q) {
            quads[q] = load_quad<kFormat>(unit, p, g * kQuads + q);
          }
          UNROLL for (int q = 0; q < kQuads; ++q) {
            store(reinterpret_cast<uint8_t*>(&out->quads[q][p]), quads[q]);
          }
          const Floats scale = load(scales.scales[u * kUnitGroups + g][p]);
          store(reinterpret_cast<float*>(&out->scales[0][p]), scale);
          if constexpr (kThis.has_minimum) {
            store(reinterpret_cast<float*>(&out->scales[1][p]),
                  offset_of<kFormat>(scale, load(scales.minimums[u * kUnitGroups + g][p])));
          }
        }
      }
    }
  }
}

// Prefetches the next piece, a little with each group of each tile.
struct PieceLookahead {
  uintptr_t address, end;
  size_t bytes_per_group;

  INLINE void advance() {
    if (address >= end) return;
    for (const uintptr_t stop = address + bytes_per_group; address < stop; address += 64) {
      prefetch(address);
    }
  }
};

// Adds to `out`, where the float sums stay, since they are touched once a group.
template <GroupKind kKind, int kRows, int kPanels>
NOINLINE void unpacked_panels(const UnpackedGroup<kKind>* group, int num_groups, int first_panel,
                              const ByteGroup<kKind.size>* tile, PieceLookahead& ahead,
                              float* out) {
  out += first_panel * kLanes;
  for (const auto* end = group + num_groups; group < end; ++group, tile += kRows) {
    ahead.advance();
    Words dots[kRows][kPanels];
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int p = 0; p < kPanels; ++p) dots[r][p] = splat_word(tile[r].start);
    }
    const auto* quads = reinterpret_cast<const uint8_t*>(&group->quads[0][first_panel]);
    KEEP_LOOP for (const int8_t* codes = tile->codes, *stop = codes + kKind.size; codes < stop;) {
      UNROLL for (int q = 0; q < 2; ++q, codes += 4, quads += kLineBytes) {
        Words weights[kPanels];
        UNROLL for (int p = 0; p < kPanels; ++p) weights[p] = load_words(quads + p * sizeof(Words));
        add_dots<kKind.dot>(dots, codes, sizeof(*tile), weights);
      }
    }
    const auto* scales = reinterpret_cast<const float*>(&group->scales[0][first_panel]);
    const float* offsets = scales + (kKind.has_offset ? kStripWidth : 0);
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int p = 0; p < kPanels; ++p) {
        float* sum = out + r * kStripWidth + p * kLanes;
        store(sum, fold_group<kKind>(load(sum), dots[r][p], tile[r], load(scales + p * kLanes),
                                     load(offsets + p * kLanes)));
      }
    }
  }
}

// The sums wait in memory between pieces, exactly as they do between groups.
template <GroupKind kKind>
NOINLINE void gemm_unpacked(const MatmulTask& task,
                            void (*unpack)(const uint8_t*, int, UnpackedGroup<kKind>*)) {
  const FormatInfo& format = kFormats[int(task.format)];
  const int height = task.tile_height, num_tiles = (task.num_rows + height - 1) / height;
  const size_t piece_bytes = kPieceDepth / format.block_size * format.block_bytes;
  const size_t turns = num_tiles * (kPieceDepth / kKind.size) * (height > kTwoPanelHeight ? 2 : 1);
  UnpackedGroup<kKind> piece[kPieceDepth / kKind.size];
  alignas(64) float sums[kPassRows * kStripWidth];

  const uint8_t* packed = task.strips;
  for (int strip = task.first_strip; strip < task.first_strip + task.num_strips; ++strip) {
    __builtin_memset(sums, 0, task.num_rows * kStripWidth * sizeof(float));
    for (int first = 0; first < task.depth; first += kPieceDepth) {
      const int depth = smaller(kPieceDepth, task.depth - first);
      const bool is_last = first + depth == task.depth;
      unpack(packed, depth, piece);
      packed += depth / format.block_size * format.block_bytes;
      PieceLookahead ahead{uintptr_t(packed), uintptr_t(packed) + piece_bytes,
                           (piece_bytes / turns + 63) / 64 * 64};
      for (int row = 0; row < task.num_rows; row += height) {
        const int rows = smaller(height, task.num_rows - row);
        const auto* tile =
            reinterpret_cast<const ByteGroup<kKind.size>*>(task.tiles + row * task.row_bytes) +
            first / kKind.size * rows;
        float* own = sums + row * kStripWidth;
        if (is_last) prefetch_outputs(task, row, rows, strip);
        with_constant<kIntTileHeight>(rows, [&]<int kRows>() {
          constexpr int kPanels = kRows <= kTwoPanelHeight ? 2 : 1;
          for (int panel = 0; panel < 2; panel += kPanels) {
            unpacked_panels<kKind, kRows, kPanels>(piece, depth / kKind.size, panel, tile, ahead,
                                                   own);
          }
        });
        if (is_last) finish_tile(task, row, rows, strip, own);
      }
    }
  }
}

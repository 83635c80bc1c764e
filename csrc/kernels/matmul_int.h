// sums[rows, 32] += tile[rows, depth] * strip, in every integer format.
//
// Order: a group's sum of (value - center) * code is an exact integer. Groups are folded in
// ascending order, each by sum = fma(integer, row scale * column scale, sum) and then, if the
// format has minimums, by sum = fma(row total, column offset, sum).

// All that a tile needs to know of a format.
struct GroupKind {
  int size;
  Dot dot;
  bool has_offset;
};

template <Format kFormat>
constexpr GroupKind kKindOf{kInfo<kFormat>.group_size, kDotOf<kFormat>, kInfo<kFormat>.has_minimum};

template <int kSize, Dot kDot>
struct RowGroupOf {
  using Type = ByteGroup<kSize>;
};
template <int kSize>
struct RowGroupOf<kSize, Dot::kShorts> {
  using Type = ShortGroup<kSize>;
};
template <GroupKind kKind>
using RowGroup = typename RowGroupOf<kKind.size, kKind.dot>::Type;

template <int kSize>
INLINE Words start_of(const ShortGroup<kSize>&) {
  return splat_word(0);
}
template <int kSize>
INLINE Words start_of(const ByteGroup<kSize>& group) {
  return splat_word(group.start);
}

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

// The weight whose value is the center.
template <Format kFormat>
INLINE Floats offset_of(Floats scale, Floats minimum) {
  static_assert(kInfo<kFormat>.has_minimum || kInfo<kFormat>.zero == kInfo<kFormat>.center);
  return fma(scale, splat(kInfo<kFormat>.center), minimum);
}

template <GroupKind kKind>
INLINE Floats fold_group(Floats sum, Words dots, const RowGroup<kKind>& row, Floats scale,
                         Floats offset) {
  if constexpr (kKind.dot == Dot::kSmall) {
    UNROLL for (int i = 0; i < kRegisters; ++i) dots.r[i] = small_finish(dots.r[i]);
  }
  sum = fma(from_signed(dots), splat(row.scale) * scale, sum);
  if constexpr (kKind.has_offset) sum = fma(splat(row.total), offset, sum);
  return sum;
}

// How far each of `kStreams` streams is read ahead with close hints. Fewer bits take longer to
// unpack, and need more lead.
template <Format kFormat, int kStreams>
constexpr size_t kShortLookahead = kInfo<kFormat>.bits == 8 ? 512 : 2048 / kStreams;

// For a kernel that is bound by memory: fetches as many bytes as it is about to read, further on.
template <Format kFormat, int kBytes, int kStreams = kGemvStrips>
INLINE void read_ahead(const uint8_t* from, Hints hints) {
  const bool is_short = hints == Hints::kCloseStreaming && kGemvStrips > 1;
  const uintptr_t ahead = uintptr_t(from) + (is_short ? kShortLookahead<kFormat, kStreams>
                                                      : kLookaheadBytes / kGemvStrips);
  if (hints != Hints::kPlain) {
    UNROLL for (int at = 0; at < kBytes; at += 64) prefetch_once(ahead + at);
  } else {
    UNROLL for (int at = 0; at < kBytes; at += 64) prefetch(ahead + at);
  }
}

// GEMV: one row times `count` strips, `apart` bytes from each other. It unpacks in registers.
//
// From the outside in, the loops take: a block, with its scales; a slice of it, which is a whole
// number of groups and of packed units; each strip, so that memory serves them at once; a group.
// It is one function because GCC's code for Q8_0 measured 3% slower when it was split.
template <Format kFormat>
NOINLINE void int_row(const uint8_t* strip, int count, size_t apart, const MatmulTask& task,
                      float* out) {
  constexpr FormatInfo kThis = kInfo<kFormat>;
  constexpr GroupKind kKind = kKindOf<kFormat>;
  constexpr int kSliceSize = kKind.size > kUnitSize ? kKind.size : kUnitSize;
  constexpr int kSliceGroups = kSliceSize / kKind.size, kWords = sizeof(RowGroup<kKind>::codes) / 4;
  constexpr int kSliceBytes = kSliceSize / kUnitSize * kUnitBytes<kFormat>;
  if (kGemvStrips == 1) count = 1;
  const Hints hints = task.hints;
  // Two streams of int16 lose a fifth by it.
  constexpr bool kReadsAhead = kGemvStrips == 1 || kKind.dot != Dot::kShorts;
  UNROLL for (int p = 0; p < 2 * kGemvStrips; ++p) store(out + p * kLanes, splat(0));
  const auto* row = reinterpret_cast<const RowGroup<kKind>*>(task.tiles);
  for (const auto* end = row + task.depth / kKind.size; row < end; strip += kThis.block_bytes) {
    BlockScales<kFormat> blocks[kGemvStrips];
    KEEP_LOOP for (int s = 0; s < count; ++s) {
      if (kReadsAhead) read_ahead<kFormat, kThis.header_bytes>(strip + s * apart, hints);
      load_scales(strip + s * apart, blocks[s]);
    }
    KEEP_LOOP for (int slice = 0; slice < kThis.block_size / kSliceSize;
                   ++slice, row += kSliceGroups) {
      KEEP_LOOP for (int s = 0; s < count; ++s) {
        const uint8_t* codes = strip + s * apart + kThis.header_bytes + slice * kSliceBytes;
        UNROLL for (int g = 0; g < kSliceGroups; ++g) {
          // The group's exact dots with the strip's two panels, a packed unit at a time.
          Words dots[1][2] = {{start_of(row[g]), start_of(row[g])}};
          KEEP_LOOP for (int first = 0; first < kWords; first += kUnitQuads) {
            constexpr int kCount = kWords < kUnitQuads ? kWords : kUnitQuads;
            constexpr int kBytes =
                kKind.dot == Dot::kShorts ? kCount * kLineBytes : kUnitBytes<kFormat>;
            const uint8_t* unit = codes + first / kUnitQuads * kBytes;
            if (kReadsAhead && g == 0) read_ahead<kFormat, kBytes>(unit, hints);
            UNROLL for (int q = 0; q < kCount; ++q) {
              const Words weights[] = {load_operand<kFormat>(unit, 0, g * kWords + q),
                                       load_operand<kFormat>(unit, 1, g * kWords + q)};
              add_dots<kKind.dot>(dots,
                                  reinterpret_cast<const uint8_t*>(row[g].codes) + 4 * (first + q),
                                  0, weights);
            }
          }
          // Scaled, they join each panel's sums.
          UNROLL for (int p = 0; p < 2; ++p) {
            const int group = slice * kSliceGroups + g;
            const Floats scale = load(blocks[s].scales[group][p]);
            const Floats offset = offset_of<kFormat>(scale, load(blocks[s].minimums[group][p]));
            float* sum = out + (2 * s + p) * kLanes;
            store(sum, fold_group<kKind>(load(sum), dots[0][p], row[g], scale, offset));
          }
        }
      }
    }
  }
}

// A tile reads its weights in one of two layouts. In both, a block is a header and then the codes
// of kGroups groups, and a slice takes two words of each column.

// As they are packed, for formats whose codes lie in one plane.
template <Format kFormat>
struct Packed {
  static constexpr GroupKind kKind = kKindOf<kFormat>;
  static constexpr int kGroups = kBlockGroups<kFormat>, kHeaderBytes = kInfo<kFormat>.header_bytes;
  static constexpr int kSliceBytes = kInfo<kFormat>.bits == 4 ? kLineBytes : 2 * kLineBytes;

  static INLINE Words operand(const uint8_t* slice, int panel, int word) {
    return load_operand<kFormat>(slice, panel, word);
  }
  static INLINE Floats scale(const uint8_t* header, int panel) {
    return load_scale<kFormat>(header, panel);
  }
};

// As bytes and floats, so that a few kernels serve every format. With `kSigned`, a byte is the
// value less the center, and a sum needs no start.
template <GroupKind kOf, bool kSigned = false>
struct alignas(64) Unpacked {
  static constexpr GroupKind kKind = kOf;
  static constexpr int kGroups = 1, kHeaderBytes = (1 + kKind.has_offset) * kLineBytes;
  static constexpr int kSliceBytes = 2 * kLineBytes;

  float scales[1 + kKind.has_offset][2][kLanes];  // The scales, then the offsets.
  uint8_t quads[kKind.size / 4][2][sizeof(Words)];

  static INLINE Words operand(const uint8_t* slice, int panel, int word) {
    return load_words(slice + word * kLineBytes + panel * sizeof(Words));
  }
  static INLINE Floats scale(const uint8_t* header, int panel) {
    return from_bits(load_words(header + panel * sizeof(Words)));
  }

  // One panel's codes, which start at quad `first_quad` of a packed unit.
  template <Format kFormat>
  INLINE void fill(const uint8_t* codes, int first_quad, int panel) {
    constexpr int kQuads = kKind.size / 4, kCount = kQuads < kUnitQuads ? kQuads : kUnitQuads;
    UNROLL for (int first = 0; first < kQuads; first += kUnitQuads) {
      const uint8_t* unit = codes + first / kUnitQuads * kUnitBytes<kFormat>;
      Words words[kCount];
      UNROLL for (int q = 0; q < kCount; ++q) {
        words[q] = kSigned ? load_signed<kFormat>(unit, panel, first_quad + q)
                           : load_operand<kFormat>(unit, panel, first_quad + q);
      }
      UNROLL for (int q = 0; q < kCount; ++q) store(quads[first + q][panel], words[q]);
    }
  }
};

// The inputs of a piece. Its codes take 16 KB, and stay in the first-level cache for all tiles.
constexpr int kPieceDepth = 512;
constexpr size_t kPieceBytes = 26 << 10;
static_assert(kPieceDepth / 16 * sizeof(Unpacked<{16, Dot::kSmall, true}>) <= kPieceBytes);

template <Format kFormat, class Group = Unpacked<kKindOf<kFormat>>>
NOINLINE void unpack_piece(const uint8_t* block, int depth, uint8_t* piece) {
  constexpr FormatInfo kThis = kInfo<kFormat>;
  constexpr int kSliceSize = kThis.group_size > kUnitSize ? kThis.group_size : kUnitSize;
  constexpr int kSliceGroups = kSliceSize / kThis.group_size;
  auto* out = reinterpret_cast<Group*>(piece);
  for (; depth > 0; depth -= kThis.block_size, block += kThis.block_bytes) {
    BlockScales<kFormat> scales;
    load_scales(block, scales);
    KEEP_LOOP for (int slice = 0; slice < kThis.block_size / kSliceSize; ++slice) {
      const uint8_t* codes =
          block + kThis.header_bytes + slice * (kSliceSize / kUnitSize) * kUnitBytes<kFormat>;
      UNROLL for (int g = 0; g < kSliceGroups; ++g, ++out) {
        UNROLL for (int p = 0; p < 2; ++p) {
          out->template fill<kFormat>(codes, g * kThis.group_size / 4, p);
          const int group = slice * kSliceGroups + g;
          const Floats scale = load(scales.scales[group][p]);
          store(out->scales[0][p], scale);
          if constexpr (kThis.has_minimum) {
            store(out->scales[1][p], offset_of<kFormat>(scale, load(scales.minimums[group][p])));
          }
        }
      }
    }
  }
}

// One tile times one piece of a strip.
struct TileTask {
  const uint8_t* piece;
  const uint8_t* rows;
  int depth;
  bool is_first;  // The sums start from zero.
  float* sums;
  uintptr_t ahead, ahead_step;  // The next piece, and how much of it each prefetch moves on.
  uintptr_t next_rows;
};

// The float sums stay in registers where the target has enough. Elsewhere they wait in memory,
// which costs little, since they are touched once a group.
template <class Layout, int kRows, int kPanels>
NOINLINE void int_panels(TileTask& task, int first_panel) {
  constexpr GroupKind kKind = Layout::kKind;
  constexpr bool kKeepsSums = kRegisters == 1 && kRows <= kIntTileHeight;
  if (kPanels == 2) first_panel = 0;
  float* out = task.sums + first_panel * kLanes;
  Floats kept[kRows][kPanels];
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int p = 0; p < kPanels; ++p) {
      float* sum = out + r * kStripWidth + p * kLanes;
      if (kKeepsSums) kept[r][p] = task.is_first ? splat(0) : load(sum);
      if (!kKeepsSums && task.is_first) store(sum, splat(0));
    }
  }
  const auto* tile = reinterpret_cast<const RowGroup<kKind>*>(task.rows);
  const uint8_t* weights = task.piece;
  uintptr_t ahead = task.ahead;
  const uintptr_t ahead_step = task.ahead_step, to_next_rows = task.next_rows - uintptr_t(tile);
  for (const auto* end = tile + task.depth / kKind.size * kRows; tile < end;) {
    const uint8_t* header = weights;
    weights += Layout::kHeaderBytes;
    KEEP_LOOP for (int g = 0; g < Layout::kGroups; ++g, tile += kRows) {
      Words dots[kRows][kPanels];
      UNROLL for (int r = 0; r < kRows; ++r) {
        UNROLL for (int p = 0; p < kPanels; ++p) dots[r][p] = start_of(tile[r]);
      }
      UNROLL for (size_t at = 0; at < kRows * sizeof(*tile); at += 64) {
        __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(tile) + to_next_rows + at));
      }
      const auto* codes = reinterpret_cast<const uint8_t*>(tile->codes);
      KEEP_LOOP for (const uint8_t* stop = codes + sizeof(tile->codes); codes < stop;) {
        UNROLL for (int i = 0; i < Layout::kSliceBytes * kPanels / kLineBytes; ++i) {
          kMixesProducts ? prefetch_once(ahead + 64 * i) : prefetch(ahead + 64 * i);
        }
        ahead += ahead_step;
        UNROLL for (int word = 0; word < 2; ++word, codes += 4) {
          Words operands[kPanels];
          UNROLL for (int p = 0; p < kPanels; ++p) {
            operands[p] = Layout::operand(weights, first_panel + p, word);
          }
          add_dots<kKind.dot>(dots, codes, sizeof(*tile), operands);
        }
        weights += Layout::kSliceBytes;
      }
      Floats scales[kPanels];
      UNROLL for (int p = 0; p < kPanels; ++p) scales[p] = Layout::scale(header, first_panel + p);
      UNROLL for (int r = 0; r < kRows; ++r) {
        UNROLL for (int p = 0; p < kPanels; ++p) {
          float* sum = out + r * kStripWidth + p * kLanes;
          const Floats offset =
              kKind.has_offset ? Layout::scale(header + kLineBytes, first_panel + p) : splat(0);
          const Floats folded = fold_group<kKind>(kKeepsSums ? kept[r][p] : load(sum), dots[r][p],
                                                  tile[r], scales[p], offset);
          kKeepsSums ? void(kept[r][p] = folded) : store(sum, folded);
        }
      }
    }
  }
  task.ahead = ahead;
  UNROLL for (int r = 0; r < kRows && kKeepsSums; ++r) {
    UNROLL for (int p = 0; p < kPanels; ++p) store(out + r * kStripWidth + p * kLanes, kept[r][p]);
  }
}

template <class Layout>
NOINLINE void int_tile(TileTask& task, int rows) {
  // int16 has twice the weights to load and half the folds, so it gains from a taller tile.
  constexpr int kHeight = Layout::kKind.dot == Dot::kShorts ? kFloatTileHeight : kIntTileHeight;
  with_constant<kHeight>(rows, [&]<int kRows>() {
    constexpr int kPanels = kRows <= kTwoPanelHeight ? 2 : 1;
    for (int panel = 0; panel < 2; panel += kPanels)
      int_panels<Layout, kRows, kPanels>(task, panel);
  });
}

// GEMM, blocked over depth. The sums wait in memory between pieces, which changes no bit.
NOINLINE void int_gemm(const MatmulTask& task, void (*multiply_tile)(TileTask&, int),
                       void (*unpack)(const uint8_t*, int, uint8_t*), int deepest = kPieceDepth) {
  const FormatInfo& format = kFormats[int(task.format)];
  const int word_inputs = format.rows == RowType::kShorts ? 2 : 4;
  // Pieces are about equal, so that each has the time to fetch the next.
  const int num_pieces = (task.depth + deepest - 1) / deepest;
  const int unit = format.block_size > kGroupSize ? format.block_size : kGroupSize;
  const int piece_depth = (task.depth + num_pieces * unit - 1) / (num_pieces * unit) * unit;
  const int height = task.tile_height, num_tiles = (task.num_rows + height - 1) / height;
  const bool is_halved = format.narrow != Narrow::kNo
                             ? kRegisters > 1
                             : height > kTwoPanelHeight && height <= kIntTileHeight;
  const int slices = num_tiles * (is_halved ? 2 : 1) * piece_depth / (2 * word_inputs);
  const size_t piece_bytes = piece_depth / format.block_size * format.block_bytes;
  const int group_shift = __builtin_ctz(format.group_size);
  const size_t group_bytes = task.row_bytes / (task.depth >> group_shift);
  const size_t ahead_step = (piece_bytes + slices - 1) / slices;
  const int sharing = task.num_rows * task.row_bytes > kCachedRowBytes ? kMaxSharingStrips : 1;
  alignas(64) uint8_t unpacked[kPieceBytes];
  alignas(64) float sums[kMaxSharingStrips][kMaxBlockRows][kStripWidth];

  for (int done = 0; done < task.num_strips; done += sharing) {
    const int count = smaller(sharing, task.num_strips - done);
    for (int first = 0; first < task.depth; first += piece_depth) {
      const int depth = smaller(piece_depth, task.depth - first);
      const bool is_last = first + depth == task.depth;
      const size_t offset = first / piece_depth * piece_bytes;
      const auto rows_at = [&](int row, int input) {
        return task.tiles + row * task.row_bytes +
               (input >> group_shift) * group_bytes * smaller(height, task.num_rows - row);
      };
      for (int s = 0; s < count; ++s) {
        const auto strip_at = [&](int index) {
          return task.strips + (done + index) * task.strip_bytes;
        };
        const uint8_t* packed = strip_at(s) + offset;
        const uint8_t* next = s + 1 < count ? strip_at(s + 1) + offset
                              : is_last     ? strip_at(count)
                                            : strip_at(0) + offset + piece_bytes;
        if (unpack) unpack(packed, depth, unpacked);
        TileTask tile{.piece = unpack ? unpacked : packed,
                      .rows = nullptr,
                      .depth = depth,
                      .is_first = first == 0,
                      .sums = nullptr,
                      .ahead = uintptr_t(next),
                      .ahead_step = ahead_step,
                      .next_rows = 0};
        const int strip = task.first_strip + done + s;
        const uint8_t* rows = rows_at(0, first);
        for (int row = 0; row < task.num_rows; row += height) {
          const int num_rows = smaller(height, task.num_rows - row);
          tile.rows = rows;
          rows = row + height < task.num_rows ? rows_at(row + height, first)
                 : s + 1 < count              ? rows_at(0, first)
                                              : rows_at(0, is_last ? 0 : first + depth);
          tile.next_rows = uintptr_t(rows);
          tile.sums = sums[s][row];
          if (is_last) prefetch_outputs(task, row, num_rows, strip);
          multiply_tile(tile, num_rows);
          if (is_last) finish_tile(task, row, num_rows, strip, tile.sums);
        }
      }
    }
  }
}

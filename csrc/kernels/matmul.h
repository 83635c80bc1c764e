// GEMV and GEMM for every format: the walk over strips, and the choice of kernel.

constexpr bool kPrefersNarrow = kPrefersInt16 && kByteOffset == 0;  // x86 without VNNI.

template <Format kFormat>
constexpr bool kIsFloat = kInfo<kFormat>.rows == RowType::kFloats;

// One row times `count` strips, `apart` bytes from each other.
template <Format kFormat>
INLINE void multiply_row(const MatmulTask& task, const uint8_t* strip, int count, size_t apart,
                         float* sums) {
  if constexpr (kIsFloat<kFormat>) {
    Lookahead ahead{uintptr_t(strip) + kLookaheadBytes, 64, task.hints != Hints::kPlain};
    float_tile<kFormat>(strip, task.tiles, 1, task.depth, ahead, sums);
  } else if constexpr (kInfo<kFormat>.narrow == Narrow::kQuads) {
    quads_row<kFormat>(strip, count, apart, task, sums);
  } else if constexpr (kInfo<kFormat>.narrow == Narrow::kTwins) {
    twins_row<kFormat>(strip, count, apart, task, sums);
  } else {
    int_row<kFormat>(strip, count, apart, task, sums);
  }
}

// GEMV is bound by memory. On some targets it reads the two halves of its strips side by side,
// because the CPU's prefetcher keeps more reads in flight with two streams to follow.
template <Format kFormat>
NOINLINE void gemv_as(const MatmulTask& task) {
  constexpr int kStrips = kIsFloat<kFormat> ? 1 : kGemvStrips;
  const int num_sets = task.num_strips / kStrips;
  alignas(64) float sums[kStrips * kStripWidth];
  for (int set = 0; set < num_sets; ++set) {
    multiply_row<kFormat>(task, task.strips + set * task.strip_bytes, kStrips,
                          num_sets * task.strip_bytes, sums);
    for (int s = 0; s < kStrips; ++s) {
      finish_tile(task, 0, 1, task.first_strip + s * num_sets + set, sums + s * kStripWidth);
    }
  }
  if (const int last = kStrips * num_sets; last < task.num_strips) {
    multiply_row<kFormat>(task, task.strips + last * task.strip_bytes, 1, 0, sums);
    finish_tile(task, 0, 1, task.first_strip + last, sums);
  }
}

template <Format kFormat>
NOINLINE void float_gemm(const MatmulTask& task) {
  const int height = task.tile_height, num_tiles = (task.num_rows + height - 1) / height;
  const size_t distance = num_tiles > 1 ? task.strip_bytes : kLookaheadBytes;
  alignas(64) float sums[kMaxTileHeight * kStripWidth];
  const uint8_t* strip = task.strips;
  for (int s = task.first_strip; s < task.first_strip + task.num_strips; ++s) {
    Lookahead ahead{uintptr_t(strip) + distance, size_t(63 / num_tiles + 1), false};
    for (int row = 0; row < task.num_rows; row += height) {
      const int rows = smaller(height, task.num_rows - row);
      prefetch_outputs(task, row, rows, s);
      float_tile<kFormat>(strip, task.tiles + row * task.row_bytes, rows, task.depth, ahead, sums);
      finish_tile(task, row, rows, s, sums);
    }
    strip += task.strip_bytes;
  }
}

constexpr int kMaxPackedRows = (kRegisters == 1 ? 4 : 1) * kIntTileHeight;

// Formats with kernels of their own, which read the weights as they are packed. Each takes a while
// to compile, so the others share a few kernels.
template <Format kFormat>
constexpr bool kHasOwnTiles =
    kFormat == Format::kInt16 || kFormat == Format::kInt8 || kFormat == Format::kInt8Narrow ||
    kFormat == Format::kInt4 || kFormat == Format::kQ8_0;

// The commonest formats that gain by `few_gemm`. Intel has not been measured with AVX-512.
template <Format kFormat, Format kPlain = kInfo<kFormat>.plain>
constexpr bool kHasFewKernel =
    kRegisterBytes == 32 &&
    (kInfo<kFormat>.narrow == Narrow::kNo
         ? kPlain == Format::kInt5 || kPlain == Format::kInt6 || kPlain == Format::kQ4_0
         : kPlain == Format::kQ4K || kPlain == Format::kQ5K || kPlain == Format::kQ6K ||
               kPlain == Format::kQ8_0 || kPlain == Format::kIq4Xs);

template <Format kFormat>
INLINE void gemm_as(const MatmulTask& task) {
  if constexpr (kHasFewKernel<kFormat>) {
    if (has_few_rows<kFormat>(task)) return few_gemm<kFormat>(task);
  }
  if constexpr (kIsFloat<kFormat>) {
    float_gemm<kFormat>(task);
  } else if constexpr (kInfo<kFormat>.narrow != Narrow::kNo) {
    narrow_gemm<kFormat>(task);
  } else if constexpr (kFormat == Format::kInt15) {
    if constexpr (kPairsProducts && !kMixesProducts) {
      if (task.paired) return paired_gemm(task);
    }
    gemm_as<Format::kInt16>(task);
  } else {
    // Unpacking once for all tiles pays if there are enough of them, and something to unpack.
    constexpr bool kIsReady =
        kInfo<kFormat>.bits >= 8 && (kDotOf<kFormat> != Dot::kBytes || kByteOffset == 0);
    if constexpr (kHasOwnTiles<kFormat>) {
      if (kIsReady || task.num_rows <= kMaxPackedRows) {
        // A tall tile of int16 reads its weights slowly enough for the second-level cache.
        constexpr int kDeepest = kInfo<kFormat>.bits < 16 ? kPieceDepth
                                 : kRegisters == 1        ? 2 * kPieceDepth
                                                          : kPieceDepth / 2;
        return int_gemm(task, int_tile<Packed<kFormat>>, nullptr, kDeepest);
      }
    }
    if constexpr (!(kHasOwnTiles<kFormat> && kIsReady)) {
      int_gemm(task, int_tile<Unpacked<kKindOf<kFormat>>>, unpack_piece<kFormat>);
    }
  }
}

void gemv(const MatmulTask& task) {
  with_format(task.format, [&]<Format kFormat>() {
    // A target that would not choose a narrow format is spared compiling its GEMV.
    if constexpr (kInfo<kFormat>.narrow != Narrow::kNo && !kPrefersNarrow) {
      narrow_gemm<kFormat>(task);
    } else {
      gemv_as<kFormat>(task);
    }
  });
}

void gemm(const MatmulTask& task) {
  with_format(task.format, [&]<Format kFormat>() { gemm_as<kFormat>(task); });
}

// GEMV and GEMM for every format: the walk over strips and tiles.

// How far a lone tile reads ahead. Several tiles fetch the next strip between them instead.
constexpr size_t kLookaheadBytes = 8192;

template <Format kFormat>
NOINLINE void multiply_tile(const uint8_t* strip, const uint8_t* tile, int rows, int depth,
                            Lookahead& ahead, float* sums) {
  if constexpr (kInfo<kFormat>.rows == RowType::kFloats) {
    float_tile<kFormat>(strip, tile, rows, depth, ahead, sums);
  } else {
    int_tile<kFormat>(strip, tile, rows, depth, ahead, sums);
  }
}

// One row times kStrips strips, `apart` bytes from each other.
template <Format kFormat, int kStrips>
INLINE void multiply_row(const MatmulTask& task, const uint8_t* strip, size_t apart, float* sums) {
  if constexpr (kInfo<kFormat>.rows == RowType::kBytes) {
    imported_row<kFormat>(strip, kStrips, apart, task.tiles, task.depth, sums);
  } else if constexpr (kStrips == 2) {
    PairLookahead ahead{apart};
    int_panels<kFormat, 1, 4>(strip, 0, groups_of<kFormat>(task.tiles), task.depth, ahead, sums);
  } else {
    Lookahead ahead{uintptr_t(strip) + kLookaheadBytes, 64, task.bypass_cache};
    multiply_tile<kFormat>(strip, task.tiles, 1, task.depth, ahead, sums);
  }
}

// GEMV is bound by memory. On some targets it reads the two halves of its strips side by side,
// because the CPU's prefetcher keeps more reads in flight with two streams to follow.
template <Format kFormat>
NOINLINE void gemv_as(const MatmulTask& task) {
  constexpr int kStrips = kInfo<kFormat>.rows == RowType::kFloats ? 1 : kGemvStrips;
  const int turns = task.num_strips / kStrips;
  alignas(64) float sums[kStrips * kStripWidth];
  for (int turn = 0; turn < turns; ++turn) {
    multiply_row<kFormat, kStrips>(task, task.strips + turn * task.strip_bytes,
                                   turns * task.strip_bytes, sums);
    for (int s = 0; s < kStrips; ++s) {
      finish_tile(task, 0, 1, task.first_strip + s * turns + turn, sums + s * kStripWidth);
    }
  }
  if (const int last = kStrips * turns; last < task.num_strips) {
    multiply_row<kFormat, 1>(task, task.strips + last * task.strip_bytes, 0, sums);
    finish_tile(task, 0, 1, task.first_strip + last, sums);
  }
}

template <Format kFormat>
NOINLINE void gemm_as(const MatmulTask& task) {
  const int height = task.tile_height, num_tiles = (task.num_rows + height - 1) / height;
  const size_t distance = num_tiles > 1 ? task.strip_bytes : kLookaheadBytes;
  alignas(64) float sums[kMaxTileHeight * kStripWidth];
  const uint8_t* strip = task.strips;
  for (int s = task.first_strip; s < task.first_strip + task.num_strips; ++s) {
    Lookahead ahead{uintptr_t(strip) + distance, size_t(63 / num_tiles + 1), false};
    for (int row = 0; row < task.num_rows; row += height) {
      const int rows = smaller(height, task.num_rows - row);
      prefetch_outputs(task, row, rows, s);
      multiply_tile<kFormat>(strip, task.tiles + row * task.row_bytes, rows, task.depth, ahead,
                             sums);
      finish_tile(task, row, rows, s, sums);
    }
    strip += task.strip_bytes;
  }
}

void gemv(const MatmulTask& task) {
  with_format(task.format, [&]<Format kFormat>() { gemv_as<kFormat>(task); });
}

void gemm(const MatmulTask& task) {
  with_format(task.format, [&]<Format kFormat>() {
    if constexpr (kInfo<kFormat>.rows == RowType::kBytes) {
      gemm_unpacked<kKindOf<kFormat>>(task, unpack_piece<kFormat>);
    } else {
      gemm_as<kFormat>(task);
    }
  });
}

// GEMM of the byte formats on AMX. A tile product is a group's exact integer sum, as VNNI's is, and
// is folded in the same order, so the bits are those of every other target.

constexpr int kAmxRows = 16;

// Two sets of a sum, rows and weights, so that one product runs while the last is stored.
void configure_tiles(int group_size) {
  struct alignas(64) {
    uint8_t palette = 1, start_row = 0, reserved[14] = {};
    uint16_t row_bytes[16] = {};
    uint8_t rows[16] = {};
  } config;
  for (int first = 0; first < 6; first += 3) {
    config.rows[first] = config.rows[first + 1] = kAmxRows;
    config.rows[first + 2] = group_size / 4;
    config.row_bytes[first] = config.row_bytes[first + 2] = sizeof(Words);
    config.row_bytes[first + 1] = group_size;
  }
  asm volatile("ldtilecfg %0" ::"m"(config));
}

// In assembly, because GCC's intrinsics do not say that they touch memory.
template <int kFirst>
INLINE void multiply_group(const void* rows, size_t stride, const uint8_t* weights) {
  asm volatile(
      "tilezero %%tmm%c0\n"
      "tileloadd (%3,%4), %%tmm%c1\n"
      "tileloadd (%5,%6), %%tmm%c2\n"
      "tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kFirst),
      "i"(kFirst + 1), "i"(kFirst + 2), "r"(rows), "r"(stride), "r"(weights),
      "r"(size_t{kLineBytes})
      : "memory");
}

template <int kFirst>
INLINE void store_sums(void* out) {
  asm volatile("tilestored %%tmm%c0, (%1,%2)" ::"i"(kFirst), "r"(out), "r"(sizeof(Words))
               : "memory");
}

// It always computes 16 rows. Those past a short tile read what follows it, and are not used.
template <class Layout>
NOINLINE void amx_tile(TileTask& task, int rows) {
  constexpr GroupKind kKind{Layout::kKind.size, Dot::kBytes, Layout::kKind.has_offset};
  constexpr int kBlockBytes = Layout::kHeaderBytes + kKind.size / 4 * kLineBytes;
  constexpr int kLead = 3, kRing = 4;
  using Group = ByteGroup<kKind.size>;
  const auto* const tile = reinterpret_cast<const Group*>(task.rows);
  const int count = task.depth / kKind.size;
  const uintptr_t step = task.ahead_step * kKind.size / 16;
  const uintptr_t to_next_rows = task.next_rows - uintptr_t(tile);
  const uint8_t* const piece = task.piece;
  uintptr_t ahead = task.ahead;
  alignas(64) uint8_t dots[kRing][kAmxRows][sizeof(Words)];

  // The products run through both panels, a little ahead of the folds.
  const auto multiply = [&](int index) {
    const int panel = index >= count, group = index - panel * count;
    const uint8_t* weights =
        piece + group * kBlockBytes + Layout::kHeaderBytes + panel * sizeof(Words);
    void* last = dots[(index + kRing - 1) % kRing];
    const bool has_next = index < 2 * count, has_last = index > 0 && index <= 2 * count;
    if (index % 2) {
      if (has_next) multiply_group<3>(tile + group * rows, sizeof(Group), weights);
      if (has_last) store_sums<0>(last);
    } else {
      if (has_next) multiply_group<0>(tile + group * rows, sizeof(Group), weights);
      if (has_last) store_sums<3>(last);
    }
  };
  UNROLL for (int index = 0; index < kLead; ++index) multiply(index);
  KEEP_LOOP for (int panel = 0, index = 0; panel < 2; ++panel) {
    float* out = task.sums + panel * kLanes;
    Floats sums[kAmxRows];
    UNROLL for (int r = 0; r < kAmxRows; ++r) {
      sums[r] = task.is_first ? splat(0) : load(out + r * kStripWidth);
    }
    KEEP_LOOP for (int group = 0; group < count; ++group, ++index) {
      multiply(index + kLead);
      const Group* own = tile + group * rows;
      UNROLL for (size_t at = 0; at < kAmxRows * sizeof(Group); at += 128) {
        __builtin_prefetch(
            reinterpret_cast<const void*>(uintptr_t(own) + to_next_rows + at + 64 * panel));
      }
      KEEP_LOOP for (uintptr_t at = 0; at < step; at += 64) prefetch(ahead + at);
      ahead += step;
      const uint8_t* header = piece + group * kBlockBytes;
      const Floats scale = Layout::scale(header, panel);
      const Floats offset = kKind.has_offset ? Layout::scale(header + kLineBytes, panel) : splat(0);
      UNROLL for (int r = 0; r < kAmxRows; ++r) {
        const Words sum = load_words(dots[index % kRing][r]);
        sums[r] = fold_group<kKind>(sums[r], sum, own[r], scale, offset);
      }
    }
    UNROLL for (int r = 0; r < kAmxRows; ++r) store(out + r * kStripWidth, sums[r]);
  }
  task.ahead = ahead;
}

void amx_gemm(const MatmulTask& task) {
  const FormatInfo& format = kFormats[int(task.format)];
  if (format.bits > 8 || task.tile_height != kAmxRows) return gemm(task);
  configure_tiles(format.group_size);
  with_format(task.format, [&]<Format kFormat>() {
    if constexpr (kFormat == Format::kInt8 || kFormat == Format::kQ8_0) {
      int_gemm(task, amx_tile<Packed<kFormat>>, nullptr);
    } else if constexpr (kInfo<kFormat>.bits <= 8 && kInfo<kFormat>.narrow == Narrow::kNo) {
      constexpr GroupKind kKind{kKindOf<kFormat>.size, Dot::kBytes, kKindOf<kFormat>.has_offset};
      int_gemm(task, amx_tile<Unpacked<kKind>>, unpack_piece<kFormat, Unpacked<kKind, true>>);
    }
  });
  asm volatile("tilerelease");
}

constexpr Kernels with_amx(Kernels kernels) {
  kernels.name = "amx";
  kernels.byte_tile_height = kAmxRows;
  kernels.gemm = amx_gemm;
  return kernels;
}

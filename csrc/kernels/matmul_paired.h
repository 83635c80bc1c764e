// Integer products with half the multiplications, by Winograd's identity:
//
//   a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1
//
// The last two terms belong to one side each, so they are summed once, and a sum starts from them.
// It is exact if a + b fits in 16 bits. It takes as many instructions as the plain way, but Zen 3
// has four pipes that add and two that multiply, and runs it a sixth faster.

typedef uint16_t ShortRegister __attribute__((vector_size(kRegisterBytes)));

// On AVX2, 4 rows x 1 vector: 8 sums, 4 weights, 2 broadcasts and 2 additions, in 16 registers.
// With wider ones it takes two vectors, or the broadcasts would set the pace.
constexpr int kPairedVectors = kRegisters == 1 ? 2 : 1, kPairedTileHeight = 4 * kPairedVectors;

// What `add_dots` would add for two words of each row, and with `kPaired` both sides' own terms.
template <bool kPaired, int kRows, int kVectors>
INLINE void add_two_dots(Words (&sums)[kRows][kVectors], const void* first, const void* second,
                         size_t stride, const Words (&weights)[2][kVectors]) {
  if constexpr (!kPaired) {
    add_dots<Dot::kShorts>(sums, first, stride, weights[0]);
    add_dots<Dot::kShorts>(sums, second, stride, weights[1]);
  } else {
    const auto plus = [&](const void* codes, int r, const Words& other) {
      const Words x = splat_word(read<uint32_t>(static_cast<const uint8_t*>(codes) + r * stride));
      EACH_REGISTER(Words, WordRegister(ShortRegister(x.r[i]) + ShortRegister(other.r[i])));
    };
    UNROLL for (int at = 0; at < kRows * kVectors; ++at) {
      const int r = at / kVectors, v = at % kVectors;
      const Words a = plus(first, r, weights[1][v]), b = plus(second, r, weights[0][v]);
      UNROLL for (int i = 0; i < kRegisters; ++i) {
        sums[r][v].r[i] = dot<Dot::kShorts>(sums[r][v].r[i], a.r[i], b.r[i]);
      }
    }
    forget_memory();
  }
}

// `start` less one side's own term, in each lane.
INLINE Words less_own_term(Words start, Words first, Words second) {
  EACH_REGISTER(Words, start.r[i] - dot<Dot::kShorts>(WordRegister{}, first.r[i], second.r[i]));
}

// A group of a strip. Word i of a column is paired with word i + kHalf.
struct alignas(64) PairedGroup {
  static constexpr int kHalf = kGroupSize / 4;

  float scales[2][kLanes];
  uint8_t starts[2][sizeof(Words)];
  uint8_t words[2][kHalf][2][sizeof(Words)];  // By panel.
};

NOINLINE void pair_shorts(const uint8_t* block, int num_groups, PairedGroup* out) {
  for (; num_groups > 0; --num_groups, block += kInfo<Format::kInt15>.block_bytes, ++out) {
    UNROLL for (int panel = 0; panel < 2; ++panel) {
      Words start = splat_word(0);
      for (int word = 0; word < PairedGroup::kHalf; ++word) {
        const auto load = [&](int index) {
          return load_operand<Format::kInt15>(block + kScaleBytes, panel, index);
        };
        const Words first = load(word), second = load(word + PairedGroup::kHalf);
        store(out->words[panel][word][0], first);
        store(out->words[panel][word][1], second);
        start = less_own_term(start, first, second);
      }
      store(out->starts[panel], start);
      store(out->scales[panel], load_scale<Format::kInt15>(block, panel));
    }
  }
}

// Some groups of a strip. They stay in the first-level cache for all tiles.
struct PairedPiece {
  static constexpr int kMaxGroups = 3;

  PairedGroup groups[kMaxGroups];
  int strip, first_group, num_groups;
  bool is_last;
  uintptr_t ahead, ahead_step;  // The next piece, and how much of it to fetch with each group.
};

// One group of a tile and panel. The same order as `int_panels`, and so the same bits.
template <int kRows>
INLINE void paired_panel(const PairedGroup& group, int panel, const ShortGroup<kGroupSize>* tile,
                         float* sums) {
  Words dots[kRows][1];
  UNROLL for (int r = 0; r < kRows; ++r) {
    dots[r][0] = load_words(group.starts[panel]) + splat_word(tile[r].start);
  }
  UNROLL for (int word = 0; word < PairedGroup::kHalf; ++word) {
    const auto& words = group.words[panel][word];
    const Words weights[2][1] = {{load_words(words[0])}, {load_words(words[1])}};
    const int16_t* codes = tile->codes + 2 * word;
    add_two_dots<true>(dots, codes, codes + kGroupSize / 2, sizeof(*tile), weights);
  }
  const Floats scale = load(group.scales[panel]);
  UNROLL for (int r = 0; r < kRows; ++r) {
    float* sum = sums + r * kStripWidth + panel * kLanes;
    store(sum, fma(from_signed(dots[r][0]), splat(tile[r].scale) * scale, load(sum)));
  }
}

// The tiles from `row` to `end`, which all have kRows rows.
template <int kRows>
NOINLINE void paired_tiles(const MatmulTask& task, PairedPiece& piece, int row, int end,
                           float (*sums)[kStripWidth]) {
  const size_t tile_bytes = kRows * task.row_bytes, step = piece.ahead_step;
  uintptr_t ahead = piece.ahead;
  for (; row < end; row += kRows) {
    if (piece.is_last) prefetch_outputs(task, row, kRows, piece.strip);
    if (piece.first_group == 0) {
      UNROLL for (int i = 0; i < 2 * kRows; ++i) {
        store(sums[row + i / 2] + i % 2 * kLanes, splat(0));
      }
    }
    const uint8_t* rows = task.tiles + row * task.row_bytes;
    KEEP_LOOP for (int panel = 0; panel < 2; ++panel) {
      auto* tile =
          reinterpret_cast<const ShortGroup<kGroupSize>*>(rows) + piece.first_group * kRows;
      const PairedGroup *group = piece.groups, *last = group + piece.num_groups;
      KEEP_LOOP for (; group < last; ++group, tile += kRows) {
        KEEP_LOOP for (uintptr_t at = 0; at < step; at += 64) prefetch(ahead + at);
        ahead += step;
        // Each panel fetches every other line of the next tile.
        UNROLL for (size_t at = 0; at < kRows * sizeof(*tile); at += 128) {
          __builtin_prefetch(
              reinterpret_cast<const void*>(uintptr_t(tile) + tile_bytes + at + 64 * panel));
        }
        paired_panel<kRows>(*group, panel, tile, sums[row]);
      }
    }
  }
  piece.ahead = ahead;
}

// GEMM, blocked over depth. These tiles leave the CPU no slots to spare, so `int_gemm`'s call and
// bookkeeping for each would cost 3%.
NOINLINE void paired_gemm(const MatmulTask& task) {
  constexpr int kHeight = kPairedTileHeight, kBlockBytes = kInfo<Format::kInt15>.block_bytes;
  const int num_groups = task.depth / kGroupSize, rows = task.num_rows;
  const int num_pieces = (num_groups + PairedPiece::kMaxGroups - 1) / PairedPiece::kMaxGroups;
  const int whole = rows / kHeight * kHeight, num_tiles = (rows + kHeight - 1) / kHeight;
  alignas(64) float sums[kMaxBlockRows][kStripWidth];
  PairedPiece piece;
  piece.ahead_step = kBlockBytes / (2 * num_tiles) + 1;
  for (int s = 0; s < task.num_strips; ++s) {
    piece.strip = task.first_strip + s;
    for (int index = 0; index < num_pieces; ++index) {
      piece.first_group = index * num_groups / num_pieces;
      piece.num_groups = (index + 1) * num_groups / num_pieces - piece.first_group;
      piece.is_last = index + 1 == num_pieces;
      const uint8_t* packed = task.strips + s * task.strip_bytes + piece.first_group * kBlockBytes;
      piece.ahead = uintptr_t(packed) + piece.num_groups * kBlockBytes;
      pair_shorts(packed, piece.num_groups, piece.groups);
      paired_tiles<kHeight>(task, piece, 0, whole, sums);
      if (whole == rows) continue;
      with_constant<kHeight - 1>(
          rows - whole, [&]<int kRows>() { paired_tiles<kRows>(task, piece, whole, rows, sums); });
    }
    finish_tile(task, 0, rows, piece.strip, sums[0]);
  }
}

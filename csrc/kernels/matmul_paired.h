// Integer products with half the multiplications, by Winograd's identity:
//
//   a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1
//
// The last two terms belong to one side each, so they are summed once, and a sum starts from them.
// It is exact if a + b fits in 16 bits. It takes as many instructions as the plain way, but Zen 3
// has four pipes that add and two that multiply, and runs it a sixth faster.

typedef uint16_t ShortRegister __attribute__((vector_size(kRegisterBytes)));

// 4 rows x 1 panel: 8 sums, 4 weights, 2 broadcasts and 2 additions, in 16 registers.
constexpr int kPairedTileHeight = 4;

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

NOINLINE void pair_shorts(const uint8_t* block, int depth, uint8_t* piece) {
  using Group = PairedGroup;
  auto* out = reinterpret_cast<Group*>(piece);
  for (; depth > 0; depth -= kGroupSize, block += kInfo<Format::kInt15>.block_bytes, ++out) {
    UNROLL for (int panel = 0; panel < 2; ++panel) {
      Words start = splat_word(0);
      for (int word = 0; word < Group::kHalf; ++word) {
        const auto load = [&](int index) {
          return load_operand<Format::kInt15>(block + kScaleBytes, panel, index);
        };
        const Words first = load(word), second = load(word + Group::kHalf);
        store(out->words[panel][word][0], first);
        store(out->words[panel][word][1], second);
        start = less_own_term(start, first, second);
      }
      store(out->starts[panel], start);
      store(out->scales[panel], load_scale<Format::kInt15>(block, panel));
    }
  }
}

// The same order as `int_panels`, and so the same bits.
template <int kRows>
NOINLINE void paired_panel(TileTask& task, int panel) {
  using Group = PairedGroup;
  float* out = task.sums + panel * kLanes;
  for (int r = 0; r < kRows && task.is_first; ++r) store(out + r * kStripWidth, splat(0));
  const auto* tile = reinterpret_cast<const ShortGroup<kGroupSize>*>(task.rows);
  const auto* group = reinterpret_cast<const Group*>(task.piece);
  const uintptr_t to_next_rows = task.next_rows - uintptr_t(tile);
  const uintptr_t step = task.ahead_step * Group::kHalf;
  uintptr_t ahead = task.ahead;
  for (const Group* end = group + task.depth / kGroupSize; group < end; ++group, tile += kRows) {
    KEEP_LOOP for (uintptr_t at = 0; at < step; at += 64) prefetch(ahead + at);
    ahead += step;
    UNROLL for (size_t at = 0; at < kRows * sizeof(*tile); at += 128) {
      __builtin_prefetch(
          reinterpret_cast<const void*>(uintptr_t(tile) + to_next_rows + at + 64 * panel));
    }
    Words dots[kRows][1];
    UNROLL for (int r = 0; r < kRows; ++r) {
      dots[r][0] = load_words(group->starts[panel]) + splat_word(tile[r].start);
    }
    UNROLL for (int word = 0; word < Group::kHalf; ++word) {
      const auto& words = group->words[panel][word];
      const Words weights[2][1] = {{load_words(words[0])}, {load_words(words[1])}};
      const int16_t* codes = tile->codes + 2 * word;
      add_two_dots<true>(dots, codes, codes + kGroupSize / 2, sizeof(*tile), weights);
    }
    const Floats scale = load(group->scales[panel]);
    UNROLL for (int r = 0; r < kRows; ++r) {
      float* sum = out + r * kStripWidth;
      store(sum, fma(from_signed(dots[r][0]), splat(tile[r].scale) * scale, load(sum)));
    }
  }
  task.ahead = ahead;
}

NOINLINE void paired_tile(TileTask& task, int rows) {
  with_constant<kPairedTileHeight>(rows, [&]<int kRows>() {
    for (int panel = 0; panel < 2; ++panel) paired_panel<kRows>(task, panel);
  });
}

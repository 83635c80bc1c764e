// GEMM for Zen 5, which multiplies on two of its four pipes. Two words in three are paired by
// Winograd's identity (see matmul_paired.h), so that the additions fill the other two pipes.
// The order is that of `int_panels`, and so are the bits.

static_assert(kRegisters == 1);

typedef uint8_t ByteRegister __attribute__((vector_size(kRegisterBytes)));

// What a word of weights is multiplied with. Bytes have their center taken off, and are then raised
// by 128 on the side that the instruction takes as unsigned.
enum class Role {
  kPlain,   // Raised. It meets its own word of the row.
  kFirst,   // Raised. With the row's next word added, it meets the second.
  kSecond,  // It has the row's previous word added.
};

template <GroupKind kKind>
constexpr int kGroupWords = sizeof(RowGroup<kKind>::codes) / 4;

// A group never ends within a pair.
template <GroupKind kKind>
constexpr Role role_of(int word) {
  return Role((word + (kGroupWords<kKind> % 3 == 2)) % 3);
}

template <GroupKind kKind>
INLINE WordRegister plus_codes(WordRegister a, WordRegister b) {
  if (kKind.dot == Dot::kShorts) return WordRegister(ShortRegister(a) + ShortRegister(b));
  return WordRegister(ByteRegister(a) + ByteRegister(b));
}

// Makes each group of a prepared row start from less its own term, and cancel the raising.
template <GroupKind kKind>
void mix_groups(const RowTask& task) {
  constexpr int kWords = kGroupWords<kKind>, kRuns = (kWords + kLanes - 1) / kLanes;
  constexpr uint32_t kRaising = kKind.dot == Dot::kShorts ? 0 : 0x80808080;
  uint16_t firsts[kRuns] = {}, raised[kRuns] = {};
  UNROLL for (int word = 0; word < kWords; ++word) {
    firsts[word / kLanes] |= (role_of<kKind>(word) == Role::kFirst) << word % kLanes;
    raised[word / kLanes] |= (role_of<kKind>(word) != Role::kSecond) << word % kLanes;
  }
  auto* group = reinterpret_cast<RowGroup<kKind>*>(task.tile) + task.row;
  for (int first = 0; first < task.depth; first += kKind.size, group += task.height) {
    WordRegister sums{};
    UNROLL for (int run = 0; run < kRuns; ++run) {
      const auto* codes = reinterpret_cast<const uint8_t*>(group->codes) + run * kRegisterBytes;
      sums = dot<kKind.dot>(sums, load_some_words(codes + 4, firsts[run]) ^ kRaising,
                            load_some_words(codes, raised[run]));
    }
    group->start = -sum_of_words(sums);
  }
}

// A group of a strip.
template <GroupKind kKind>
struct alignas(64) MixedGroup {
  float scales[1 + kKind.has_offset][2][kLanes];  // The scales, then the offsets.
  WordRegister starts[2];                         // Less the columns' own terms.
  Words words[kGroupWords<kKind>][2];

  // As in `Unpacked`.
  template <Format kFormat>
  INLINE void fill(const uint8_t* codes, int first_word, int panel) {
    constexpr int kUnitWords = kKind.dot == Dot::kShorts ? kUnitSize / 2 : kUnitQuads;
    WordRegister previous{}, own_term{};
    UNROLL for (int word = 0; word < kGroupWords<kKind>; ++word) {
      const uint8_t* unit = codes + word / kUnitWords * kUnitBytes<kFormat>;
      WordRegister weights =
          load_operand<kFormat>(unit, panel, first_word + word % kUnitWords).r[0];
      const bool is_second = role_of<kKind>(word) == Role::kSecond;
      if (kKind.dot != Dot::kShorts) {
        const uint8_t change = (is_second ? 0 : 128) - kInfo<kFormat>.center;
        weights = WordRegister(ByteRegister(weights) + change);
      }
      words[word][panel].r[0] = weights;
      if (is_second) own_term = dot<kKind.dot>(own_term, previous, weights);
      previous = weights;
    }
    starts[panel] = -own_term;
  }
};

// `fold_group`, for a sum that stays in its register.
template <GroupKind kKind>
INLINE void add_group(Floats& sum, Words dots, const RowGroup<kKind>& row, Floats scale,
                      Floats offset) {
  add_product(sum.r[0], from_signed(dots).r[0], (splat(row.scale) * scale).r[0]);
  if constexpr (kKind.has_offset) add_product(sum.r[0], splat(row.total).r[0], offset.r[0]);
}

// The rows are not fetched ahead: the CPU does that by itself, and the hints cost 2%.
template <GroupKind kKind, int kRows>
NOINLINE void mixed_rows(TileTask& task) {
  Floats sums[kRows][2];
  for_each_sum<kRows, 2>([&](int r, int p) __attribute__((always_inline)) {
    sums[r][p] = task.is_first ? splat(0) : load(task.sums + r * kStripWidth + p * kLanes);
  });
  const auto* tile = reinterpret_cast<const RowGroup<kKind>*>(task.rows);
  const auto* group = reinterpret_cast<const MixedGroup<kKind>*>(task.piece);
  uintptr_t ahead = task.ahead;
  const uintptr_t ahead_step = task.ahead_step;
  for (const auto* end = group + task.depth / kKind.size; group < end; ++group, tile += kRows) {
    fetch_share<4 * kGroupWords<kKind>, 0>(ahead, ahead_step, 0, 0);
    Words dots[kRows][2];
    for_each_sum<kRows, 2>([&](int r, int p) __attribute__((always_inline)) {
      dots[r][p].r[0] = group->starts[p] + tile[r].start;
      asm volatile("" : "+v"(dots[r][p].r[0]));  // Or GCC finds it late, and runs out of registers.
    });
    const auto* codes = reinterpret_cast<const uint8_t*>(tile->codes);
    UNROLL for (int word = 0; word < kGroupWords<kKind>; ++word, codes += 4) {
      if (role_of<kKind>(word) == Role::kPlain) {
        add_dots<kKind.dot>(dots, codes, sizeof(*tile), group->words[word]);
      }
      if (role_of<kKind>(word) != Role::kFirst) continue;
      for_each_sum<kRows, 2>([&](int r, int p) __attribute__((always_inline)) {
        const auto side = [&](int own) {
          const Words x = splat_word(read<uint32_t>(codes + r * sizeof(*tile) + 4 * (1 - own)));
          return plus_codes<kKind>(group->words[word + own][p].r[0], x.r[0]);
        };
        dots[r][p].r[0] = dot<kKind.dot>(dots[r][p].r[0], side(0), side(1));
      });
      forget_memory();
    }
    for_each_sum<kRows, 2>([&](int r, int p) __attribute__((always_inline)) {
      add_group<kKind>(sums[r][p], dots[r][p], tile[r], load(group->scales[0][p]),
                       load(group->scales[kKind.has_offset][p]));
    });
  }
  task.ahead = ahead;
  for_each_sum<kRows, 2>([&](int r, int p) __attribute__((always_inline)) {
    store(task.sums + r * kStripWidth + p * kLanes, sums[r][p]);
  });
}

template <GroupKind kKind>
NOINLINE void mixed_tile(TileTask& task, int rows) {
  with_constant<kIntTileHeight>(rows, [&]<int kRows>() { mixed_rows<kKind, kRows>(task); });
}

template <Format kFormat>
INLINE void mixed_gemm(const MatmulTask& task) {
  using Group = MixedGroup<kKindOf<kFormat>>;
  // With the sums and the rows that pass by, a piece must stay in the first-level cache.
  constexpr int kDeepest = kInfo<kFormat>.bits == 16         ? 384
                           : kInfo<kFormat>.group_size == 16 ? 256
                                                             : kPieceDepth;
  static_assert(kDeepest / kInfo<kFormat>.group_size * sizeof(Group) <= kPieceBytes);
  int_gemm(task, mixed_tile<kKindOf<kFormat>>, unpack_piece<kFormat, Group>, kDeepest);
}

// Vectors of 16 lanes, built on the few register primitives that a target defines.

#define EACH_REGISTER(Type, expression)                                   \
  Type result;                                                            \
  UNROLL for (int i = 0; i < kRegisters; ++i) result.r[i] = (expression); \
  return result

struct Floats {
  FloatRegister r[kRegisters];
};
struct Words {
  WordRegister r[kRegisters];
};

// Zen 5, whose ways are in matmul_mixed.h.
constexpr bool kMixesProducts = kPairsProducts && kRegisters == 1;

constexpr float kInfinity = __builtin_inff();

INLINE int smaller(int a, int b) { return a < b ? a : b; }
INLINE int larger(int a, int b) { return a > b ? a : b; }

template <class T>
INLINE T read(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
INLINE void write(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof(T));
}

INLINE Floats load(const float* from) {
  EACH_REGISTER(Floats, read<FloatRegister>(from + i * kRegisterLanes));
}
INLINE Words load_words(const uint8_t* from) {
  EACH_REGISTER(Words, read<WordRegister>(from + i * kRegisterBytes));
}
INLINE Floats load_halves(const uint16_t* from) {
  EACH_REGISTER(Floats, widen_halves(from + i * kRegisterLanes));
}
INLINE void store(float* to, Floats a) {
  UNROLL for (int i = 0; i < kRegisters; ++i) write(to + i * kRegisterLanes, a.r[i]);
}
INLINE void store(uint8_t* to, Words a) {
  UNROLL for (int i = 0; i < kRegisters; ++i) write(to + i * kRegisterBytes, a.r[i]);
}

// Subtracting zero changes no value, not even -0, so it compiles to a plain broadcast.
INLINE Floats splat(float a) { EACH_REGISTER(Floats, a - FloatRegister{}); }
INLINE Words splat_word(uint32_t a) { EACH_REGISTER(Words, a - WordRegister{}); }
INLINE float lane(Floats a, int index) {
  return a.r[index / kRegisterLanes][index % kRegisterLanes];
}

INLINE Floats operator+(Floats a, Floats b) { EACH_REGISTER(Floats, a.r[i] + b.r[i]); }
INLINE Floats operator-(Floats a, Floats b) { EACH_REGISTER(Floats, a.r[i] - b.r[i]); }
INLINE Floats operator*(Floats a, Floats b) { EACH_REGISTER(Floats, a.r[i] * b.r[i]); }
INLINE Floats operator/(Floats a, Floats b) { EACH_REGISTER(Floats, a.r[i] / b.r[i]); }
INLINE Floats fma(Floats a, Floats b, Floats c) {
  EACH_REGISTER(Floats, fused_multiply_add(a.r[i], b.r[i], c.r[i]));
}

// Both return b if either is NaN.
INLINE Floats max(Floats a, Floats b) { EACH_REGISTER(Floats, greater_of(a.r[i], b.r[i])); }
INLINE Floats min(Floats a, Floats b) { EACH_REGISTER(Floats, lesser_of(a.r[i], b.r[i])); }

INLINE Floats if_less(Floats a, Floats b, Floats then, Floats otherwise) {
  EACH_REGISTER(Floats, a.r[i] < b.r[i] ? then.r[i] : otherwise.r[i]);
}

INLINE Words operator+(Words a, Words b) { EACH_REGISTER(Words, a.r[i] + b.r[i]); }
INLINE Words operator|(Words a, Words b) { EACH_REGISTER(Words, a.r[i] | b.r[i]); }
INLINE Words operator&(Words a, uint32_t mask) { EACH_REGISTER(Words, a.r[i] & mask); }
INLINE Words operator^(Words a, uint32_t mask) { EACH_REGISTER(Words, a.r[i] ^ mask); }
INLINE Words operator<<(Words a, int bits) { EACH_REGISTER(Words, a.r[i] << bits); }
INLINE Words operator>>(Words a, int bits) { EACH_REGISTER(Words, a.r[i] >> bits); }

INLINE Words bits_of(Floats a) { EACH_REGISTER(Words, (WordRegister)a.r[i]); }
INLINE Floats from_bits(Words a) { EACH_REGISTER(Floats, (FloatRegister)a.r[i]); }
INLINE Floats from_signed(Words a) {
  EACH_REGISTER(Floats, __builtin_convertvector((IntRegister)a.r[i], FloatRegister));
}

INLINE Floats abs(Floats a) { return from_bits(bits_of(a) & 0x7fffffff); }
INLINE Floats square_root(Floats a) {
  for (FloatRegister& each : a.r) {
    UNROLL for (int i = 0; i < kRegisterLanes; ++i) each[i] = __builtin_sqrtf(each[i]);
  }
  return a;
}
INLINE Floats clamp(Floats a, float low, float high) {
  return min(max(a, splat(low)), splat(high));
}
INLINE Floats low_bf16(Words a) { return from_bits(a << 16); }
INLINE Floats high_bf16(Words a) { EACH_REGISTER(Floats, (FloatRegister)high_halves(a.r[i])); }

// Rounds to the nearest bf16, ties to even, left in the high half.
INLINE Words round_to_bf16(Floats a) {
  const Words bits = bits_of(a);
  return (bits + (bits >> 16 & 1) + splat_word(0x7fff)) & 0xffff0000;
}

// Saturates, so a large weight cannot become infinite.
INLINE void store_halves(uint16_t* to, Floats a) {
  a = clamp(a, -65504, 65504);
  UNROLL for (int i = 0; i < kRegisters; ++i) narrow_to_halves(to + i * kRegisterLanes, a.r[i]);
}

INLINE Floats lane_numbers() {
  static constexpr float kNumbers[kLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kNumbers);
}

// Lane i gets lane i ^ kDistance.
template <int kDistance>
INLINE Floats swap_lanes(Floats a) {
  if constexpr (kDistance >= kRegisterLanes) {
    EACH_REGISTER(Floats, a.r[i ^ (kDistance / kRegisterLanes)]);
  } else {
    EACH_REGISTER(Floats, swap_within<kDistance>(a.r[i]));
  }
}

// The one tree by which lanes are folded. Every lane gets the result.
INLINE Floats sum_of_lanes(Floats a) {
  a = a + swap_lanes<8>(a);
  a = a + swap_lanes<4>(a);
  a = a + swap_lanes<2>(a);
  return a + swap_lanes<1>(a);
}

INLINE Floats max_of_lanes(Floats a) {
  a = max(a, swap_lanes<8>(a));
  a = max(a, swap_lanes<4>(a));
  a = max(a, swap_lanes<2>(a));
  return max(a, swap_lanes<1>(a));
}

// Of a square of registers, swaps the two blocks of this size that are off each diagonal.
template <int kDistance>
INLINE void transpose_blocks(FloatRegister (&a)[kRegisterLanes]) {
  IntRegister is_second;
  UNROLL for (int i = 0; i < kRegisterLanes; ++i) is_second[i] = i & kDistance ? -1 : 0;
  UNROLL for (int i = 0; i < kRegisterLanes; ++i) {
    if (i & kDistance) continue;
    FloatRegister &low = a[i], &high = a[i + kDistance];
    const FloatRegister swapped = swap_within<kDistance>(is_second < 0 ? low : high);
    low = is_second < 0 ? swapped : low;
    high = is_second < 0 ? high : swapped;
  }
  if constexpr (kDistance > 1) transpose_blocks<kDistance / 2>(a);
}

// Lane j of `to[i]` becomes lane i of `from[j]`.
INLINE void transpose(const Floats (&from)[kLanes], Floats (&to)[kLanes]) {
  UNROLL for (int at = 0; at < kRegisters * kRegisters; ++at) {
    const int down = at / kRegisters, across = at % kRegisters;
    FloatRegister square[kRegisterLanes];
    UNROLL for (int i = 0; i < kRegisterLanes; ++i) {
      square[i] = from[down * kRegisterLanes + i].r[across];
    }
    transpose_blocks<kRegisterLanes / 2>(square);
    UNROLL for (int i = 0; i < kRegisterLanes; ++i) {
      to[across * kRegisterLanes + i].r[down] = square[i];
    }
  }
}

// A hint, so the address need not be valid.
INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

INLINE void prefetch_once(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 0);
}

// Calls body<count>(), for a count from 1 to kMax.
template <int kMax, class Body>
INLINE void with_constant(int count, const Body& body) {
  if constexpr (kMax > 1) {
    if (count < kMax) return with_constant<kMax - 1>(count, body);
  }
  body.template operator()<kMax>();
}

// Calls body<format>().
template <int kFirst = 0, class Body>
INLINE void with_format(Format format, const Body& body) {
  if constexpr (kFirst + 1 < kNumFormats) {
    if (int(format) != kFirst) return with_format<kFirst + 1>(format, body);
  }
  body.template operator()<Format(kFirst)>();
}

// Zero if x is finite, and otherwise NaN. Rounding to integers would hide an overflow, so this is
// added to the scale.
INLINE float nan_unless_finite(float x) { return x - x; }

// Makes the compiler load a value again instead of keeping it in a register that a tile needs.
INLINE void forget_memory() { asm volatile("" ::: "memory"); }

// Calls body<width>(first) from `first` up to `count`, in the widest pieces that fit.
template <int kWidest, class Body>
INLINE void in_pieces(int first, int count, const Body& body) {
  for (; first + kWidest <= count; first += kWidest) body.template operator()<kWidest>(first);
  if constexpr (kWidest > 1) in_pieces<kWidest / 2>(first, count, body);
}

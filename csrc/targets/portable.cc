// Any little-endian CPU. It gives the same bits as the other targets, slowly: without a fused
// multiply-add in hardware, each one is a library call.
#define TOKENMILL_PORTABLE

#include "targets/kernels.h"

namespace tokenmill {
namespace {

constexpr int kRegisterBytes = 16;
#include "kernels/registers.h"

constexpr int kFloatTileHeight = 2, kIntTileHeight = 2, kQueryTileHeight = 2, kTwoPanelHeight = 1;
constexpr int kGemvStrips = 1, kFreeRows = 1;
constexpr bool kPrefersInt16 = true, kPairsProducts = false;

NOINLINE FloatRegister fused_multiply_add(FloatRegister a, FloatRegister b, FloatRegister c) {
  for (int i = 0; i < kRegisterLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}
INLINE void add_product(FloatRegister& sum, FloatRegister a, FloatRegister b) {
  sum = fused_multiply_add(a, b, sum);
}
INLINE FloatRegister greater_of(FloatRegister a, FloatRegister b) { return a > b ? a : b; }
INLINE FloatRegister lesser_of(FloatRegister a, FloatRegister b) { return a < b ? a : b; }

template <int kDistance>
INLINE FloatRegister swap_within(FloatRegister a) {
  return FloatRegister{a[kDistance], a[1 ^ kDistance], a[2 ^ kDistance], a[3 ^ kDistance]};
}

// A half's exponent is biased by 15, a float's by 127.
constexpr uint32_t kExponentShift = (127 - 15) << 23;

// Weights are finite.
NOINLINE FloatRegister widen_halves(const uint16_t* from) {
  const WordRegister halves{from[0], from[1], from[2], from[3]}, size = halves & 0x7fff;
  const FloatRegister subnormal =
      __builtin_convertvector((IntRegister)size, FloatRegister) * 0x1p-24f;
  const WordRegister normal = (size << 13) + kExponentShift;
  const WordRegister bits = size < 0x400 ? (WordRegister)subnormal : normal;
  return (FloatRegister)(bits | (halves & 0x8000) << 16);
}

// The caller has clamped `a` to the finite halves.
NOINLINE void narrow_to_halves(uint16_t* to, FloatRegister a) {
  const WordRegister size = (WordRegister)a & 0x7fffffff;
  // Next to 0.5, floats are as far apart as subnormal halves, so the addition does the rounding.
  const WordRegister subnormal = (WordRegister)((FloatRegister)size + 0.5f) & 0x7ff;
  const WordRegister normal = (size - kExponentShift + 0xfff + (size >> 13 & 1)) >> 13;
  const WordRegister halves = (FloatRegister)size < 0x1p-14f ? subnormal : normal;
  for (int i = 0; i < kRegisterLanes; ++i)
    to[i] = halves[i] | (((WordRegister)a)[i] >> 16 & 0x8000);
}

INLINE WordRegister high_halves(WordRegister a) { return a & 0xffff0000; }
NOINLINE WordRegister look_up(const int8_t* table, WordRegister codes) {
  WordRegister values{};
  for (int i = 0; i < kRegisterLanes; ++i) {
    for (int shift = 0; shift < 32; shift += 8)
      values[i] |= uint32_t(uint8_t(table[codes[i] >> shift & 15])) << shift;
  }
  return values;
}
INLINE void store_low_shorts(int16_t* to, WordRegister a) {
  for (int i = 0; i < kRegisterLanes; ++i) to[i] = int16_t(a[i]);
}
INLINE void store_low_bytes(int8_t* to, WordRegister a) {
  for (int i = 0; i < kRegisterLanes; ++i) to[i] = int8_t(a[i]);
}

constexpr uint32_t kByteOffset = 0;
constexpr bool kSmallIsSigned = true;
INLINE uint32_t small_start(uint32_t center, uint32_t first_pairs, uint32_t second_pairs) {
  return center == 128 ? 0 : -center * (first_pairs + second_pairs);  // See load_operand.
}
INLINE WordRegister small_finish(WordRegister sum) { return sum; }

template <Dot kDot>
NOINLINE WordRegister dot(WordRegister sum, WordRegister weights, WordRegister codes) {
  if (kDot == Dot::kHalves) {
    typedef uint16_t Halves __attribute__((vector_size(kRegisterBytes)));
    typedef int16_t Signed __attribute__((vector_size(kRegisterBytes)));
    const Halves w = (Halves)weights, x = (Halves)codes;
    const Halves even = (Halves)((Signed)(x << 8) >> 8), odd = (Halves)((Signed)x >> 8);
    return (WordRegister)((Halves)sum + (w & 0xff) * even + (w >> 8) * odd);
  }
  constexpr int kBits = kDot == Dot::kShorts ? 16 : 8;
  for (int shift = 0; shift < 32; shift += kBits) {
    const auto part = [&](WordRegister a) { return (IntRegister)(a << shift) >> (32 - kBits); };
    sum += (WordRegister)(part(weights) * part(codes));
  }
  return sum;
}
INLINE WordRegister byte_pairs(WordRegister weights, WordRegister codes) {
  return dot<Dot::kHalves>(WordRegister{}, weights, codes);
}
INLINE WordRegister short_pairs(WordRegister a, WordRegister b) {
  return dot<Dot::kShorts>(WordRegister{}, a, b);
}

#include "kernels/all.h"

}  // namespace

constinit const Kernels kPortableKernels = make_kernels("portable");

}  // namespace tokenmill

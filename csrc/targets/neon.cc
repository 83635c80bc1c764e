// NEON with the dot-product extension: Graviton 2, Apple M1 and later.
#include <arm_neon.h>

#include "targets/kernels.h"

namespace tokenmill {
namespace {

constexpr int kRegisterBytes = 16;
#include "kernels/registers.h"

// 6 rows x 1 panel: 24 sums, 4 weights and a broadcast, of 32 registers.
constexpr int kFloatTileHeight = 6, kIntTileHeight = 6, kQueryTileHeight = 6, kTwoPanelHeight = 2;
constexpr int kGemvStrips = 1, kFreeRows = 4;
constexpr bool kPrefersInt16 = false, kPairsProducts = false;

INLINE FloatRegister fused_multiply_add(FloatRegister a, FloatRegister b, FloatRegister c) {
  return vfmaq_f32(c, a, b);
}
INLINE void add_product(FloatRegister& sum, FloatRegister a, FloatRegister b) {
  sum = vfmaq_f32(sum, a, b);
}
// Not vmaxq and vminq, which treat NaN and zeros unlike the other targets.
INLINE FloatRegister greater_of(FloatRegister a, FloatRegister b) { return a > b ? a : b; }
INLINE FloatRegister lesser_of(FloatRegister a, FloatRegister b) { return a < b ? a : b; }

template <int kDistance>
INLINE FloatRegister swap_within(FloatRegister a) {
  return kDistance == 1 ? vrev64q_f32(a) : vextq_f32(a, a, 2);
}

INLINE FloatRegister widen_halves(const uint16_t* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}
INLINE void narrow_to_halves(uint16_t* to, FloatRegister a) {
  vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(a)));
}
INLINE WordRegister high_halves(WordRegister a) { return a & 0xffff0000; }
INLINE WordRegister look_up(const int8_t* table, WordRegister codes) {
  return (WordRegister)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)codes);
}
INLINE void store_low_shorts(int16_t* to, WordRegister a) { vst1_s16(to, vmovn_s32((int32x4_t)a)); }
INLINE void store_low_bytes(int8_t* to, WordRegister a) {
  const uint16x4_t shorts = vmovn_u32(a);
  const uint8x8_t bytes = vmovn_u16(vcombine_u16(shorts, shorts));
  __builtin_memcpy(to, &bytes, kRegisterLanes);
}

constexpr uint32_t kByteOffset = 0;
constexpr bool kSmallIsSigned = true;
INLINE uint32_t small_start(uint32_t center, uint32_t first_pairs, uint32_t second_pairs) {
  return center == 128 ? 0 : -center * (first_pairs + second_pairs);  // See load_operand.
}
INLINE WordRegister small_finish(WordRegister sum) { return sum; }

INLINE WordRegister byte_pairs(WordRegister weights, WordRegister codes) {
  const uint16x8_t w = (uint16x8_t)weights;
  const int16x8_t x = (int16x8_t)codes;
  const uint16x8_t even = (uint16x8_t)vshrq_n_s16(vshlq_n_s16(x, 8), 8);
  return (WordRegister)((w & 0xff) * even + (w >> 8) * (uint16x8_t)vshrq_n_s16(x, 8));
}
INLINE WordRegister short_pairs(WordRegister a, WordRegister b) {
  const int16x8_t w = (int16x8_t)a, x = (int16x8_t)b;
  return (WordRegister)vpaddq_s32(vmull_s16(vget_low_s16(w), vget_low_s16(x)),
                                  vmull_high_s16(w, x));
}

template <Dot kDot>
INLINE WordRegister dot(WordRegister sum, WordRegister weights, WordRegister codes) {
  if (kDot == Dot::kShorts) return sum + short_pairs(weights, codes);
  if (kDot == Dot::kHalves) {
    return (WordRegister)((uint16x8_t)sum + (uint16x8_t)byte_pairs(weights, codes));
  }
  return (WordRegister)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)codes);
}

#include "kernels/all.h"

}  // namespace

constinit const Kernels kNeonKernels = make_kernels("neon");

}  // namespace tokenmill

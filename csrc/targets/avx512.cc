// AVX-512 with VNNI: Cascade Lake, Zen 4 and later.
#include <immintrin.h>

#include "kernels.h"

namespace tokenmill {
namespace {

constexpr int kRegisterBytes = 64;
#include "kernels/registers.h"

// 12 rows x 2 panels: 24 sums, 2 weights and a broadcast, of 32 registers.
constexpr int kFloatTileHeight = 12, kIntTileHeight = 12, kTwoPanelHeight = 12;
constexpr bool kPairsStrips = false;

INLINE FloatRegister fused_multiply_add(FloatRegister a, FloatRegister b, FloatRegister c) {
  return _mm512_fmadd_ps(a, b, c);
}
// In assembly, so that GCC keeps each sum of a tile in one register.
INLINE void add_product(FloatRegister& sum, FloatRegister a, FloatRegister b) {
  FloatRegister result = sum;
  asm("vfmadd231ps %2, %1, %0" : "+v"(result) : "v"(a), "v"(b));
  sum = result;
}
INLINE FloatRegister greater_of(FloatRegister a, FloatRegister b) { return _mm512_max_ps(a, b); }
INLINE FloatRegister lesser_of(FloatRegister a, FloatRegister b) { return _mm512_min_ps(a, b); }

template <int kDistance>
INLINE FloatRegister swap_within(FloatRegister a) {
  constexpr int kOrder = kDistance == 1 || kDistance == 4 ? 0xb1 : 0x4e;
  return kDistance < 4 ? _mm512_permute_ps(a, kOrder) : _mm512_shuffle_f32x4(a, a, kOrder);
}

INLINE FloatRegister widen_halves(const uint16_t* from) {
  return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)from));
}
INLINE void narrow_to_halves(uint16_t* to, FloatRegister a) {
  _mm256_storeu_si256((__m256i*)to, _mm512_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
}
INLINE WordRegister high_halves(WordRegister a) { return a & 0xffff0000; }
INLINE void store_low_shorts(int16_t* to, WordRegister a) {
  _mm256_storeu_si256((__m256i*)to, _mm512_cvtepi32_epi16((__m512i)a));
}
INLINE void store_low_bytes(int8_t* to, WordRegister a) {
  _mm_storeu_si128((__m128i*)to, _mm512_cvtepi32_epi8((__m512i)a));
}

// The instruction takes unsigned weights, so bytes are raised by 128.
INLINE uint32_t int8_start(uint32_t codes) { return -128u * codes; }
INLINE uint32_t int4_start(uint32_t first_pairs, uint32_t second_pairs) {
  return -8u * (first_pairs + second_pairs);
}
INLINE WordRegister int4_finish(WordRegister sum) { return sum; }

template <Format kFormat>
INLINE WordRegister dot(WordRegister sum, WordRegister weights, WordRegister codes) {
  if (kFormat == Format::kInt8) weights ^= 0x80808080;
  // In assembly, because GCC 12 copies the sum to another register and back around the intrinsic.
  if (kFormat == Format::kInt16) {
    asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(codes));
  } else {
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(codes));
  }
  return sum;
}

#include "kernels/all.h"

}  // namespace

constinit const Kernels kAvx512Kernels = make_kernels("avx512");

}  // namespace tokenmill

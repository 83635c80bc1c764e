// What the AVX-512 targets share: everything but the integer products.

constexpr int kRegisterBytes = 64;
#include "kernels/registers.h"

// 12 rows x 2 panels: 24 sums, 2 weights and a broadcast, of 32 registers.
constexpr int kFloatTileHeight = 12, kQueryTileHeight = 12, kTwoPanelHeight = 12;
// Half as many, since each integer sum has a float sum beside it.
constexpr int kIntTileHeight = 6;
constexpr int kGemvStrips = 1;
constexpr bool kPrefersInt16 = true;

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
INLINE WordRegister look_up(const int8_t* table, WordRegister codes) {
  const __m512i entries = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)table));
  return (WordRegister)_mm512_shuffle_epi8(entries, (__m512i)codes);
}
INLINE void store_low_shorts(int16_t* to, WordRegister a) {
  _mm256_storeu_si256((__m256i*)to, _mm512_cvtepi32_epi16((__m512i)a));
}
INLINE void store_low_bytes(int8_t* to, WordRegister a) {
  _mm_storeu_si128((__m128i*)to, _mm512_cvtepi32_epi8((__m512i)a));
}
INLINE WordRegister byte_pairs(WordRegister weights, WordRegister codes) {
  return (WordRegister)_mm512_maddubs_epi16((__m512i)weights, (__m512i)codes);
}
INLINE WordRegister short_pairs(WordRegister a, WordRegister b) {
  return (WordRegister)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}

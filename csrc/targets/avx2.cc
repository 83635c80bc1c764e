// AVX2 with FMA and F16C: Haswell, Zen and later.
#include <immintrin.h>

#include "targets/kernels.h"

namespace tokenmill {
namespace {

constexpr int kRegisterBytes = 32;
#include "kernels/registers.h"

// 6 rows x 1 panel: 12 sums, 2 weights, a broadcast and an integer product, in 16 registers.
constexpr int kFloatTileHeight = 6, kIntTileHeight = 6, kQueryTileHeight = 6, kTwoPanelHeight = 2;
constexpr int kGemvStrips = 2, kFreeRows = 5;
constexpr bool kPrefersInt16 = true, kPairsProducts = true;

INLINE FloatRegister fused_multiply_add(FloatRegister a, FloatRegister b, FloatRegister c) {
  return _mm256_fmadd_ps(a, b, c);
}
// In assembly, so that GCC keeps each sum of a tile in one register.
INLINE void add_product(FloatRegister& sum, FloatRegister a, FloatRegister b) {
  FloatRegister result = sum;
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(result) : "x"(a), "x"(b));
  sum = result;
}
INLINE FloatRegister greater_of(FloatRegister a, FloatRegister b) { return _mm256_max_ps(a, b); }
INLINE FloatRegister lesser_of(FloatRegister a, FloatRegister b) { return _mm256_min_ps(a, b); }

template <int kDistance>
INLINE FloatRegister swap_within(FloatRegister a) {
  if constexpr (kDistance == 4) return _mm256_permute2f128_ps(a, a, 1);
  return _mm256_permute_ps(a, kDistance == 1 ? 0xb1 : 0x4e);
}

INLINE FloatRegister widen_halves(const uint16_t* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from));
}
INLINE void narrow_to_halves(uint16_t* to, FloatRegister a) {
  _mm_storeu_si128((__m128i*)to, _mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
}
// The mask stays in memory: the tallest tile has no register to spare for it.
INLINE WordRegister high_halves(WordRegister a) {
  static constexpr WordRegister kMask = 0xffff0000 - WordRegister{};
  asm("vpand %1, %0, %0" : "+x"(a) : "m"(kMask));
  return a;
}
INLINE WordRegister look_up(const int8_t* table, WordRegister codes) {
  const __m256i entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)table));
  return (WordRegister)_mm256_shuffle_epi8(entries, (__m256i)codes);
}
INLINE void store_low_shorts(int16_t* to, WordRegister a) {
  const __m256i low = (__m256i)(a & 0xffff);
  _mm_storeu_si128((__m128i*)to,
                   _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}
INLINE void store_low_bytes(int8_t* to, WordRegister a) {
  const __m256i bytes = _mm256_shuffle_epi8((__m256i)a, _mm256_set1_epi32(0x0c080400));
  _mm_storel_epi64((__m128i*)to, _mm_unpacklo_epi32(_mm256_castsi256_si128(bytes),
                                                    _mm256_extracti128_si256(bytes, 1)));
}

INLINE WordRegister byte_pairs(WordRegister weights, WordRegister codes) {
  return (WordRegister)_mm256_maddubs_epi16((__m256i)weights, (__m256i)codes);
}
INLINE WordRegister short_pairs(WordRegister a, WordRegister b) {
  return (WordRegister)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}
INLINE WordRegister add_pairs(__m256i shorts) {
  return (WordRegister)_mm256_madd_epi16(shorts, _mm256_set1_epi16(1));
}

constexpr uint32_t kByteOffset = 0;
constexpr bool kSmallIsSigned = false;

// A lane holds two 16-bit sums, each over half of a group. They may wrap on the way, but with the
// center cancelled they end within 256 * 127 in every format, so a group is widened only once.
INLINE uint32_t small_start(uint32_t center, uint32_t first_pairs, uint32_t second_pairs) {
  return (-center * first_pairs & 0xffff) | (-center * second_pairs) << 16;
}
INLINE WordRegister small_finish(WordRegister sum) { return add_pairs((__m256i)sum); }

// The additions are in assembly, or GCC would regroup them and spill.
template <Dot kDot>
INLINE WordRegister dot(WordRegister sum, WordRegister weights, WordRegister codes) {
  const __m256i w = (__m256i)weights, x = (__m256i)codes;
  if (kDot == Dot::kShorts) {
    asm volatile("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16(w, x)));
  } else if (kDot == Dot::kBytes) {
    // The sign moves to the codes. They never hold -128, so two products cannot saturate.
    const __m256i products = _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w));
    asm volatile("vpaddd %1, %0, %0" : "+x"(sum) : "x"(add_pairs(products)));
  } else {
    asm volatile("vpaddw %1, %0, %0" : "+x"(sum) : "x"(_mm256_maddubs_epi16(w, x)));
  }
  return sum;
}

#include "kernels/all.h"

}  // namespace

constinit const Kernels kAvx2Kernels = make_kernels("avx2");

}  // namespace tokenmill

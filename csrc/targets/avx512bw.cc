// AVX-512 without VNNI: Skylake servers. The integer products work as in avx2.cc.
#include <immintrin.h>

#include "targets/kernels.h"

namespace tokenmill {
namespace {

#include "targets/avx512_common.h"

constexpr bool kPairsProducts = false;
constexpr int kFreeRows = 5;

INLINE WordRegister add_pairs(__m512i shorts) {
  return (WordRegister)_mm512_madd_epi16(shorts, _mm512_set1_epi16(1));
}

constexpr uint32_t kByteOffset = 0;
constexpr bool kSmallIsSigned = false;
INLINE uint32_t small_start(uint32_t center, uint32_t first_pairs, uint32_t second_pairs) {
  return (-center * first_pairs & 0xffff) | (-center * second_pairs) << 16;
}
INLINE WordRegister small_finish(WordRegister sum) { return add_pairs((__m512i)sum); }

template <Dot kDot>
INLINE WordRegister dot(WordRegister sum, WordRegister weights, WordRegister codes) {
  const __m512i w = (__m512i)weights, x = (__m512i)codes;
  if (kDot == Dot::kShorts) {
    asm volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(_mm512_madd_epi16(w, x)));
  } else if (kDot == Dot::kBytes) {
    const __m512i signed_x = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), __m512i{}, x);
    const __m512i products = _mm512_maddubs_epi16(_mm512_abs_epi8(w), signed_x);
    asm volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(add_pairs(products)));
  } else {
    asm volatile("vpaddw %1, %0, %0" : "+v"(sum) : "v"(_mm512_maddubs_epi16(w, x)));
  }
  return sum;
}

#include "kernels/all.h"

}  // namespace

constinit const Kernels kAvx512BwKernels = make_kernels("avx512bw");

}  // namespace tokenmill

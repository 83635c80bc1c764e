// AVX-512 with VNNI: Cascade Lake, Zen 4 and later.
#include <immintrin.h>

#include "targets/kernels.h"

namespace tokenmill {
namespace {

#include "targets/avx512_common.h"

constexpr int kFreeRows = 10;

// The instruction takes unsigned weights, so bytes are raised by 128.
INLINE uint32_t bytes_start(uint32_t codes) { return -128u * codes; }
INLINE uint32_t small_start(uint32_t center, uint32_t first_pairs, uint32_t second_pairs) {
  return -center * (first_pairs + second_pairs);
}
INLINE WordRegister small_finish(WordRegister sum) { return sum; }

template <Dot kDot>
INLINE WordRegister dot(WordRegister sum, WordRegister weights, WordRegister codes) {
  if (kDot == Dot::kBytes) weights ^= 0x80808080;
  // In assembly, because GCC 12 copies the sum to another register and back around the intrinsic.
  if (kDot == Dot::kShorts) {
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

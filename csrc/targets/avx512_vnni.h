// What the targets with VNNI share.

#include "targets/avx512_common.h"

constexpr int kFreeRows = 10;

// The instruction takes unsigned weights, so bytes are raised by 128.
constexpr uint32_t kByteOffset = 128;
constexpr bool kSmallIsSigned = false;
INLINE uint32_t small_start(uint32_t center, uint32_t first_pairs, uint32_t second_pairs) {
  return -center * (first_pairs + second_pairs);
}
INLINE WordRegister small_finish(WordRegister sum) { return sum; }

template <Dot kDot>
INLINE WordRegister dot(WordRegister sum, WordRegister weights, WordRegister codes) {
  // In assembly, because GCC 12 copies the sum to another register and back around the intrinsic.
  if (kDot == Dot::kShorts) {
    asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(codes));
  } else if (kDot == Dot::kHalves) {
    asm volatile("vpaddw %1, %0, %0" : "+v"(sum) : "v"(byte_pairs(weights, codes)));
  } else {
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(codes));
  }
  return sum;
}

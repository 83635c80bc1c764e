// Zen 5 has AVX-512 with VNNI, and adds twice as fast as it multiplies. It runs the kernels of
// avx512.cc, but for those that can trade products for additions.
#include <immintrin.h>

#include "targets/kernels.h"

namespace tokenmill {
namespace {

#include "targets/avx512_vnni.h"

constexpr bool kPairsProducts = true;

// Word i is read if bit i is set, and is otherwise zero.
INLINE WordRegister load_some_words(const uint8_t* from, uint16_t which) {
  return (WordRegister)_mm512_maskz_loadu_epi32(which, from);
}

#include "kernels/all.h"
#include "kernels/matmul_mixed.h"

void mix_row(Format format, const RowTask& task) {
  with_format(format, [&]<Format kFormat>() {
    if constexpr (kInfo<kFormat>.is_pairable) mix_groups<kKindOf<kFormat>>(task);
  });
}

// The commonest formats. Each takes a while to compile.
template <Format kFormat>
constexpr bool kStreamsFewRows =
    kInfo<kFormat>.rows == RowType::kRotatedBytes
        ? kFormat != Format::kInt8Narrow
        : kFormat == Format::kQ8_0 || kFormat == Format::kQ4_0 || kFormat == Format::kIq4Xs ||
              kFormat == Format::kQ4K || kFormat == Format::kQ5K || kFormat == Format::kQ6K;

void zen5_gemm(const MatmulTask& task) {
  with_format(task.format, [&]<Format kFormat>() {
    if constexpr (kInfo<kFormat>.is_pairable) {
      if (task.paired) return mixed_gemm<kFormat>(task);
    }
    if constexpr (kStreamsFewRows<kFormat>) {
      if (has_few_rows<kFormat>(task)) return few_gemm<kFormat>(task);
    }
    // Whole bytes leave no room to pair. They are raised on the idle pipes, and so need no copy.
    if constexpr (kFormat == Format::kQ8_0 || kFormat == Format::kInt8) {
      return int_gemm(task, int_tile<Packed<kFormat>>, nullptr);
    }
    kAvx512Kernels.gemm(task);
  });
}

}  // namespace

Kernels make_zen5_kernels() {
  Kernels kernels = kAvx512Kernels;
  kernels.name = "zen5";
  kernels.paired_tile_height = kIntTileHeight;
  kernels.mix_row = mix_row;
  kernels.gemm = zen5_gemm;
  kernels.attend = attend;
  kernels.attend_segment = attend_segment;
  kernels.write_tract = write_tract;
  kernels.attend_unmasked = attend_unmasked;
  return kernels;
}

}  // namespace tokenmill

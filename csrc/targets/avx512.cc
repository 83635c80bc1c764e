// AVX-512 with VNNI: Cascade Lake, Zen 4 and later. Sapphire Rapids and later add AMX.
#include <immintrin.h>

#include "targets/kernels.h"

namespace tokenmill {
namespace {

#include "targets/avx512_vnni.h"

constexpr bool kPairsProducts = false;

#include "kernels/all.h"
#include "targets/amx.h"

}  // namespace

constinit const Kernels kAvx512Kernels = make_kernels("avx512");
constinit const Kernels kAmxKernels = with_amx(make_kernels("avx512"));

}  // namespace tokenmill

#include "targets/dispatch.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace tokenmill {
namespace {

#if defined(__x86_64__)
// Linux saves the tiles only for a process that asks.
bool may_use_amx() {
#if defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  constexpr unsigned kTileAndInt8 = 3u << 24;
  unsigned eax, ebx, ecx, edx = 0;
  __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx);
  return (edx & kTileAndInt8) == kTileAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

bool is_zen5_or_later() {
  unsigned eax = 0, ebx, ecx, edx;
  __get_cpuid(1, &eax, &ebx, &ecx, &edx);
  const unsigned family = (eax >> 8 & 0xf) + (eax >> 20 & 0xff);
  return __builtin_cpu_is("amd") && family >= 0x1a;
}
#endif

}  // namespace

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  // The builtin also checks that the system saves the registers. Older Clang's knows no "f16c".
  unsigned eax, ebx, ecx = 0, edx;
  __get_cpuid(1, &eax, &ebx, &ecx, &edx);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (ecx & bit_F16C)) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      if (__builtin_cpu_supports("avx512vnni")) {
        if (may_use_amx()) found.push_back(&kAmxKernels);
        static const Kernels zen5 = make_zen5_kernels();
        found.push_back(&kAvx512Kernels);
        found.insert(found.end() - is_zen5_or_later(), &zen5);
      }
      found.push_back(&kAvx512BwKernels);
    }
    found.push_back(&kAvx2Kernels);
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&kNeonKernels);
#elif defined(__aarch64__) && defined(__APPLE__)
  found.push_back(&kNeonKernels);
#endif
  found.push_back(&kPortableKernels);
  return found;
}

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : supported_kernels()) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this CPU cannot run the kernels named " + name);
}

Hints fastest_hints() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (is_zen5_or_later()) return Hints::kStreaming;
  if (__builtin_cpu_is("amd")) return Hints::kCloseStreaming;
#endif
  return Hints::kPlain;
}

}  // namespace tokenmill

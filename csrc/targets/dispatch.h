// Which kernels this CPU can run.
#pragma once

#include <string>
#include <vector>

#include "targets/kernels.h"

namespace tokenmill {

// Fastest first; the portable kernels are always last.
std::vector<const Kernels*> supported_kernels();

const Kernels& kernels_named(const std::string& name);

// On AMD, non-temporal prefetches keep up with memory, and leave the KV cache in the last-level
// cache. Close hints make AVX2 a fifth faster on Zen 3, and slower on Zen 5. Other CPUs are not
// measured.
Hints fastest_hints();

}  // namespace tokenmill

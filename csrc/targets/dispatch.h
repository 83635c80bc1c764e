// Which kernels this CPU can run.
#pragma once

#include <string>
#include <vector>

#include "targets/kernels.h"

namespace tokenmill {

// Fastest first; the portable kernels are always last.
std::vector<const Kernels*> supported_kernels();

const Kernels& kernels_named(const std::string& name);

// Whether non-temporal prefetches keep up with memory. On AMD they do, and they leave the KV cache
// in the last-level cache. Other CPUs are not measured.
bool streaming_is_fast();

}  // namespace tokenmill

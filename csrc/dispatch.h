// Which kernels this CPU can run.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace tokenmill {

// Fastest first; the portable kernels are always last.
std::vector<const Kernels*> supported_kernels();

const Kernels& kernels_named(const std::string& name);

}  // namespace tokenmill

// What the machine allows, for benchmarks to compare with.
#pragma once

#include <cstddef>

#include "targets/kernels.h"

namespace tokenmill {

// Bytes a second over `bytes` of memory: the mean of several passes, for the best way of
// reading.
double measure_read_bandwidth(const Kernels& kernels, int num_threads, size_t bytes);

// Floating-point operations a second in fp32, counting a multiply-add as two.
double measure_multiply_add_peak(const Kernels& kernels, int num_threads);

}  // namespace tokenmill

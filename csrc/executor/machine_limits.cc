#include "executor/machine_limits.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "runtime/memory.h"
#include "runtime/thread_pool.h"

namespace tokenmill {
namespace {

template <class Task>
double seconds_for(ThreadPool& pool, int count, const Task& task) {
  const auto start = std::chrono::steady_clock::now();
  pool.run(count, task);
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

double measure_read_bandwidth(const Kernels& kernels, int num_threads, size_t bytes) {
  constexpr size_t kPiece = 4 << 20;
  constexpr int kPasses = 12;
  const int pieces = int(std::max<size_t>(1, bytes / kPiece));
  ThreadPool pool(num_threads);
  const Mapping memory(pieces * kPiece);
  std::memset(memory.data(), 1, memory.size());
  double best = 0;
  for (const int streams : {1, 2, 4}) {
    for (const bool prefetching : {false, true}) {  // It helps some CPUs and hinders others.
      double seconds = 0;
      for (int pass = 0; pass < kPasses; ++pass) {
        seconds += seconds_for(pool, pieces, [&](int piece, int) {
          kernels.read_memory(memory.data() + piece * kPiece, kPiece, streams, prefetching);
        });
      }
      best = std::max(best, double(kPasses * memory.size()) / seconds);
    }
  }
  return best;
}

double measure_multiply_add_peak(const Kernels& kernels, int num_threads) {
  constexpr int64_t kVectors = 12'000'000;
  const int tasks = 100 * num_threads;
  ThreadPool pool(num_threads);
  return 2.0 * kLanes * kVectors * tasks /
         seconds_for(pool, tasks, [&](int, int) { kernels.multiply_add(kVectors); });
}

}  // namespace tokenmill

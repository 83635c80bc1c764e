// A LoRA adapter: for some matrices, a change of low rank, as up * down. It stays in fp32.
#pragma once

#include <new>
#include <unordered_map>
#include <vector>

#include "targets/kernels.h"
#include "weights/packed_matrix.h"

namespace tokenmill {

// The change to consecutive outputs of a matrix's stacked parts.
struct AdapterPart {
  int first_output, outputs, rank;
  const float *down, *up;  // [rank][inputs] and [outputs][rank]
};

// A load that straddles two cache lines costs twice as much.
template <class T>
struct LineAllocator {
  using value_type = T;
  T* allocate(size_t count) { return static_cast<T*>(operator new(count * sizeof(T), kLine)); }
  void deallocate(T* data, size_t) { operator delete(data, kLine); }
  bool operator==(const LineAllocator&) const = default;
  static constexpr std::align_val_t kLine{64};
};

struct LowRank {
  LowRank(const PackedMatrix& matrix, std::span<const AdapterPart> parts);

  int rank = 0;  // Of all parts together.
  int depth;     // The inputs, up to a whole vector.
  std::vector<float, LineAllocator<float>> down, up;
  std::vector<AdapterPanel> panels;  // In the order of the strips' columns. They point into `up`.
};

struct Adapter {
  std::unordered_map<const PackedMatrix*, LowRank> changes;
};

}  // namespace tokenmill

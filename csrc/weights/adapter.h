// A LoRA adapter: for some matrices, a change of low rank, as up * down. It stays in fp32.
#pragma once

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

struct LowRank {
  LowRank(const PackedMatrix& matrix, std::span<const AdapterPart> parts);

  int rank = 0;  // Of all parts together.
  int depth;     // The inputs, up to a whole vector.
  std::vector<float> down, up;
  std::vector<AdapterPanel> panels;  // In the order of the strips' columns. They point into `up`.
};

struct Adapter {
  std::unordered_map<const PackedMatrix*, LowRank> changes;
};

}  // namespace tokenmill

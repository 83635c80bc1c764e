#include "weights/adapter.h"

#include <algorithm>
#include <numeric>

#include "runtime/check.h"

namespace tokenmill {

LowRank::LowRank(const PackedMatrix& matrix, std::span<const AdapterPart> parts)
    : depth(round_up(matrix.inputs(), kLanes)) {
  require(matrix.num_experts() == 1, "experts cannot be adapted");
  const int inputs = matrix.inputs(), outputs = matrix.outputs() * (matrix.gated() ? 2 : 1);
  std::vector<int> part_of(outputs, -1), first_ranks;
  for (const AdapterPart& part : parts) {
    require(part.first_output >= 0 && part.outputs <= outputs - part.first_output && part.rank > 0,
            "an adapter does not fit its matrix");
    std::fill_n(part_of.begin() + part.first_output, part.outputs, int(first_ranks.size()));
    // Parts that were cut from one matrix have one `down`, which is then multiplied once.
    const auto same = std::ranges::find(parts, part.down, &AdapterPart::down);
    first_ranks.push_back(&*same == &part ? rank : first_ranks[same - parts.begin()]);
    require(same->rank == part.rank, "an adapter does not fit its matrix");
    for (int r = 0; r < part.rank && &*same == &part; ++r, ++rank) {
      down.insert(down.end(), part.down + size_t(r) * inputs, part.down + size_t(r + 1) * inputs);
      down.resize(size_t(rank + 1) * depth);
    }
  }

  std::vector<float> numbers(outputs);  // From 1, since padding gets 0.
  std::iota(numbers.begin(), numbers.end(), 1.f);
  numbers = matrix.arrange(numbers);
  std::vector<size_t> offsets;
  for (size_t first = 0; first < numbers.size(); first += kLanes) {
    const auto for_each_column = [&](const auto& use) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const int output = int(numbers[first + lane]) - 1;
        if (output >= 0 && part_of[output] >= 0) use(lane, output, part_of[output]);
      }
    };
    int begin = rank, end = 0;
    for_each_column([&](int, int, int index) {
      begin = std::min(begin, first_ranks[index]);
      end = std::max(end, first_ranks[index] + parts[index].rank);
    });
    panels.push_back({nullptr, begin, std::max(0, end - begin)});
    offsets.push_back(up.size());
    up.resize(up.size() + size_t(panels.back().rank) * kLanes);
    for_each_column([&](int lane, int output, int index) {
      const AdapterPart& part = parts[index];
      float* column = &up[offsets.back() + (first_ranks[index] - begin) * kLanes + lane];
      for (int r = 0; r < part.rank; ++r) {
        column[r * kLanes] = part.up[size_t(output - part.first_output) * part.rank + r];
      }
    });
  }
  for (size_t i = 0; i < panels.size(); ++i) panels[i].up = up.data() + offsets[i];
}

}  // namespace tokenmill

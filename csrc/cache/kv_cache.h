// The memory of the paged cache. The engine decides which sequence uses which block.
#pragma once

#include <vector>

#include "cache/layout.h"
#include "runtime/memory.h"

namespace tokenmill {

// A block holds its positions for the layers of one group, one head after another, or some pieces
// of a recurrent state.
class KvCache {
 public:
  // Layers and states are added, and numbered in that order, before `allocate`.
  int add_layer(KvShape shape);
  void add_reader(int layer, int window);
  int add_state(StateShape shape);
  void allocate(int num_blocks);

  KvShape shape(int layer) const;
  const std::vector<GroupShape>& groups() const { return layout_.groups; }
  int group(int layer) const { return layout_.layers[layer].block; }
  size_t block_bytes() const { return layout_.block_bytes; }
  std::span<uint8_t> block(int number) const {
    return {memory_.data() + number * block_bytes(), block_bytes()};
  }
  uint8_t* head(int layer, int head) const;  // Its keys in block 0.
  // With no blocks, it is a piece of the state before position 0, which must not be written.
  float* piece(int state, int piece, const int32_t* blocks) const;
  void copy_block(int source, int target);

 private:
  std::vector<KvLayer> layers_;
  std::vector<StateShape> states_;
  CacheLayout layout_;
  Mapping memory_, zeros_;
};

}  // namespace tokenmill

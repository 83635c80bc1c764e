// The memory of the paged KV cache. The engine decides which sequence uses which block.
#pragma once

#include <span>
#include <vector>

#include "runtime/memory.h"

namespace tokenmill {

struct KvShape {
  int num_heads, head_size;
};

// A block holds its positions for every layer, one head after another.
class KvCache {
 public:
  static size_t block_bytes(std::span<const KvShape> layers);

  // Layers are added, and numbered in that order, before `allocate`.
  int add_layer(KvShape shape);
  void allocate(int num_blocks);

  KvShape shape(int layer) const;
  size_t block_bytes() const { return block_bytes_; }
  uint8_t* head(int layer, int head) const;  // Its keys in block 0.
  void copy_block(int source, int target);

 private:
  std::vector<KvShape> shapes_;
  std::vector<size_t> offsets_{0};
  size_t block_bytes_ = 0;
  Mapping memory_;
};

}  // namespace tokenmill

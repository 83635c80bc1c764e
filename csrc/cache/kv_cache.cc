#include "cache/kv_cache.h"

#include <cstring>

#include "runtime/check.h"
#include "targets/kernels.h"

namespace tokenmill {
namespace {

size_t head_bytes(KvShape shape) {
  return 2 * (kBlockSize * shape.head_size * sizeof(int16_t) + kCacheScaleBytes);
}

}  // namespace

size_t KvCache::block_bytes(std::span<const KvShape> layers) {
  require(!layers.empty(), "a program needs a layer with a KV cache");
  // An odd number of halves, or a head's blocks could all fall into the same few cache sets.
  size_t bytes = head_bytes(layers[0]) / 2;
  for (const KvShape shape : layers) bytes += shape.num_heads * head_bytes(shape);
  return bytes;
}

int KvCache::add_layer(KvShape shape) {
  shapes_.push_back(shape);
  offsets_.push_back(offsets_.back() + shape.num_heads * head_bytes(shape));
  return int(shapes_.size()) - 1;
}

void KvCache::allocate(int num_blocks) {
  block_bytes_ = block_bytes(shapes_);
  require(num_blocks > 0 && size_t(num_blocks) <= (size_t{1} << 46) / block_bytes_,
          "the number of blocks is out of range");
  memory_ = Mapping(num_blocks * block_bytes_);
}

KvShape KvCache::shape(int layer) const {
  require(layer >= 0 && size_t(layer) < shapes_.size(), "no earlier op caches that layer");
  return shapes_[layer];
}

uint8_t* KvCache::head(int layer, int head) const {
  return memory_.data() + offsets_[layer] + head * head_bytes(shapes_[layer]);
}

void KvCache::copy_block(int source, int target) {
  std::memmove(memory_.data() + target * block_bytes_, memory_.data() + source * block_bytes_,
               block_bytes_);
}

}  // namespace tokenmill

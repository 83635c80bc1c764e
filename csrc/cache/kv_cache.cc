#include "cache/kv_cache.h"

#include <algorithm>
#include <cstring>

#include "runtime/check.h"

namespace tokenmill {

int KvCache::add_layer(KvShape shape) {
  layers_.push_back({shape, 0});
  return int(layers_.size()) - 1;
}

void KvCache::add_reader(int layer, int window) {
  layers_.at(layer).window = std::max(layers_.at(layer).window, window);
}

int KvCache::add_state(StateShape shape) {
  states_.push_back(shape);
  return int(states_.size()) - 1;
}

void KvCache::allocate(int num_blocks) {
  for (KvLayer& layer : layers_) {
    if (!layer.window) layer.window = kNoWindow;  // Nothing reads it.
  }
  layout_ = CacheLayout(layers_, states_);
  if (groups().empty()) return;
  require(num_blocks > 0 && size_t(num_blocks) <= (size_t{1} << 46) / block_bytes(),
          "the number of blocks is out of range");
  memory_ = Mapping(num_blocks * block_bytes());
  if (!states_.empty()) zeros_ = Mapping(block_bytes());
}

KvShape KvCache::shape(int layer) const {
  require(layer >= 0 && size_t(layer) < layers_.size(), "no earlier op caches that layer");
  return layers_[layer].shape;
}

uint8_t* KvCache::head(int layer, int head) const {
  return memory_.data() + layout_.layers[layer].offset + head * layers_[layer].shape.head_bytes();
}

float* KvCache::piece(int state, int piece, const int32_t* blocks) const {
  if (!blocks) return zeros_.data<float>();
  const Place place = layout_.pieces[state][piece];
  return reinterpret_cast<float*>(memory_.data() + blocks[place.block] * block_bytes() +
                                  place.offset);
}

void KvCache::copy_block(int source, int target) {
  std::memmove(memory_.data() + target * block_bytes(), memory_.data() + source * block_bytes(),
               block_bytes());
}

}  // namespace tokenmill

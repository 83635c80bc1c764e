// Writes each row's keys and values to a layer of the KV cache.
#include "ops/op.h"

namespace tokenmill {
namespace {

class CacheKv : public RowOp {
 public:
  CacheKv(const Record& record, OpContext& context)
      : kernels_(context.kernels),
        cache_(context.cache),
        k_(context.columns(record, "k")),
        v_(context.columns(record, "v")),
        head_size_(record.integer("head_size")) {
    require(head_size_ > 0 && head_size_ % kLanes == 0 && head_size_ <= kMaxHeadSize,
            "the head size must be a multiple of 16, up to 512");
    require(k_.width % head_size_ == 0 && v_.width == k_.width,
            "keys and values do not fit together");
    const KvShape shape{k_.width / head_size_, head_size_};
    layer_ = record.has("layer") ? record.integer("layer") : context.cache.add_layer(shape);
    const KvShape held = cache_.shape(layer_);
    require(held.num_heads == shape.num_heads && held.head_size == head_size_ && !held.rotated_size,
            "keys and values do not fit their layer");
  }

 private:
  void run_row(const Pass& pass, int row, int) override {
    const int group = cache_.group(layer_), position = pass.rows[row].position;
    const size_t block =
        pass.run_of(row).blocks(group)[position / kBlockSize] * cache_.block_bytes();
    for (int column = 0, head = 0; column < k_.width; column += head_size_, ++head) {
      kernels_.cache_head(k_.row(row) + column, v_.row(row) + column, head_size_,
                          cache_.head(layer_, head) + block, position % kBlockSize);
    }
  }

  const Kernels& kernels_;
  const KvCache& cache_;
  View k_, v_;
  int head_size_, layer_;
};

const RegisterOp<CacheKv> kCacheKvOp("CacheKv");

}  // namespace
}  // namespace tokenmill

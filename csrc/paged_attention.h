// The KV cache, and the division of attention among threads.
#pragma once

#include <span>
#include <vector>

#include "kernels.h"
#include "memory.h"
#include "pool.h"
#include "rows.h"

namespace tokenmill {

struct AttentionShape {
  int num_heads = 0, num_kv_heads = 0, head_size = 0;

  bool operator==(const AttentionShape&) const = default;
};

struct AttentionLayer {
  int index;
  View q, k, v, out;
  float scale, soft_cap;
  int window;
};

class PagedAttention {
 public:
  PagedAttention(const Kernels& kernels, Pool& pool, AttentionShape shape, int num_layers,
                 int num_blocks);

  static size_t block_bytes(AttentionShape shape, int num_layers);

  void copy_block(int source, int target);
  void write(const AttentionLayer& layer, int index, const Row& row);

  // Groups rows that begin with the same blocks, so that a group reads those blocks once.
  void plan(std::span<const Row> rows);
  void attend(const AttentionLayer& layer);

 private:
  struct Member {
    int index;  // In the buffers.
    Row row;
    int shared;  // As in Query.
  };

  uint8_t* head_cache(int layer, int head) const;
  AttentionTask make_task(const AttentionLayer& layer, int task, Query* queries) const;
  void attend_by_segments(const AttentionLayer& layer, int num_tasks);

  const Kernels& kernels_;
  Pool& pool_;
  AttentionShape shape_;
  size_t block_stride_;
  Mapping cache_, scratch_, partials_;

  std::vector<Member> members_;
  std::vector<int> group_starts_;  // With the end of the last group.
  int num_segments_ = 0;           // Of the longest row.
};

}  // namespace tokenmill

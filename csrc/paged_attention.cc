#include "paged_attention.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "check.h"

namespace tokenmill {
namespace {

constexpr int kAllShared = std::numeric_limits<int>::max();
constexpr int kTasksPerThread = 4;      // Fewer would leave threads idle at the end.
constexpr size_t kMaxPartials = 32768;  // 34 MiB. Beyond that there are rows enough to share out.

size_t head_bytes(AttentionShape shape) {
  return 2 * (kBlockSize * shape.head_size * sizeof(int16_t) + kCacheScaleBytes);
}

std::span<const int32_t> full_blocks(const Row& row) {
  return {row.blocks, size_t(row.position + 1) / kBlockSize};
}

}  // namespace

PagedAttention::PagedAttention(const Kernels& kernels, Pool& pool, AttentionShape shape,
                               int num_layers, int num_blocks)
    : kernels_(kernels),
      pool_(pool),
      shape_(shape),
      block_stride_(block_bytes(shape, num_layers)),
      cache_(num_blocks * block_bytes(shape, num_layers)),
      scratch_(pool.size() * sizeof(AttentionScratch)) {}

size_t PagedAttention::block_bytes(AttentionShape shape, int num_layers) {
  // An odd number of halves, or a head's blocks could all fall into the same few cache sets.
  return size_t(num_layers) * shape.num_kv_heads * head_bytes(shape) + head_bytes(shape) / 2;
}

uint8_t* PagedAttention::head_cache(int layer, int head) const {
  return cache_.data() + (size_t(layer) * shape_.num_kv_heads + head) * head_bytes(shape_);
}

void PagedAttention::copy_block(int source, int target) {
  std::memmove(cache_.data() + target * block_stride_, cache_.data() + source * block_stride_,
               block_stride_);
}

void PagedAttention::write(const AttentionLayer& layer, int index, const Row& row) {
  const size_t block = row.blocks[row.position / kBlockSize] * block_stride_;
  for (int head = 0; head < shape_.num_kv_heads; ++head) {
    const int column = head * shape_.head_size;
    kernels_.cache_head(layer.k.row(index) + column, layer.v.row(index) + column, shape_.head_size,
                        head_cache(layer.index, head) + block, row.position % kBlockSize);
  }
}

void PagedAttention::plan(std::span<const Row> rows) {
  // Sorting chunks by their blocks makes neighbours of those that share the most.
  std::vector<std::span<const Row>> chunks;
  for (size_t first = 0, next; first < rows.size(); first = next) {
    for (next = first + 1; next < rows.size() && rows[next].blocks == rows[first].blocks;) ++next;
    chunks.push_back(rows.subspan(first, next - first));
  }
  std::stable_sort(chunks.begin(), chunks.end(), [](const auto& a, const auto& b) {
    return std::ranges::lexicographical_compare(full_blocks(a.back()), full_blocks(b.back()));
  });

  const int heads_per_row = shape_.num_heads / shape_.num_kv_heads;
  const int even_share =
      divide_up(int(rows.size()) * shape_.num_heads, kTasksPerThread * pool_.size());
  const int max_queries = std::min(kMaxQueries, round_up(even_share, kernels_.int_tile_height));
  const int max_group = std::max(1, max_queries / heads_per_row);
  members_.clear();
  group_starts_.clear();
  num_segments_ = 0;
  for (const std::span<const Row> chunk : chunks) {
    for (const Row& row : chunk) {
      int shared = &row == chunk.data() ? 0 : kAllShared;
      if (shared == 0 && !members_.empty()) {
        const std::span<const int32_t> own = full_blocks(row);
        shared = kBlockSize * int(std::ranges::mismatch(own, full_blocks(members_.back().row)).in1 -
                                  own.begin());
      }
      if (shared == 0 || int(members_.size()) - group_starts_.back() == max_group) {
        group_starts_.push_back(int(members_.size()));
      }
      members_.push_back({int(&row - rows.data()), row, shared});
      num_segments_ = std::max(num_segments_, row.position / kSegmentSize + 1);
    }
  }
  group_starts_.push_back(int(members_.size()));
}

// A group's heads are consecutive tasks, which the kernel's prefetching counts on.
AttentionTask PagedAttention::make_task(const AttentionLayer& layer, int task,
                                        Query* queries) const {
  const int group = task / shape_.num_kv_heads, kv_head = task % shape_.num_kv_heads;
  const int heads_per_row = shape_.num_heads / shape_.num_kv_heads;
  int count = 0;
  for (int m = group_starts_[group]; m < group_starts_[group + 1]; ++m) {
    const auto& [index, row, shared] = members_[m];
    for (int head = 0; head < heads_per_row; ++head) {
      const int column = (kv_head * heads_per_row + head) * shape_.head_size;
      queries[count++] = {
          .q = layer.q.row(index) + column,
          .out = layer.out.row(index) + column,
          .blocks = row.blocks,
          .begin = std::max(0, row.position + 1 - layer.window),
          .end = row.position + 1,
          .shared = head == 0 ? shared : kAllShared,
      };
    }
  }
  return {
      queries,     count,         head_cache(layer.index, kv_head), block_stride_, shape_.head_size,
      layer.scale, layer.soft_cap};
}

void PagedAttention::attend(const AttentionLayer& layer) {
  const int num_tasks = (int(group_starts_.size()) - 1) * shape_.num_kv_heads;
  const size_t most_partials = members_.size() * shape_.num_heads * num_segments_;
  if (pool_.size() > 1 && num_tasks < kTasksPerThread * pool_.size() && num_segments_ > 1 &&
      most_partials <= kMaxPartials) {
    return attend_by_segments(layer, num_tasks);
  }
  pool_.run(num_tasks, [&](int task, int worker) {
    Query queries[kMaxQueries];
    kernels_.attend(make_task(layer, task, queries), scratch_.data<AttentionScratch>()[worker]);
  });
}

// A few long rows would not keep every thread busy, so each segment becomes a task.
void PagedAttention::attend_by_segments(const AttentionLayer& layer, int num_tasks) {
  int largest_group = 0, earliest = kAllShared;
  for (size_t group = 0; group + 1 < group_starts_.size(); ++group) {
    largest_group = std::max(largest_group, group_starts_[group + 1] - group_starts_[group]);
  }
  for (const Member& member : members_) earliest = std::min(earliest, member.row.position);
  const int first_segment = std::max(0, earliest + 1 - layer.window) / kSegmentSize;
  const int count = num_segments_ - first_segment;
  const size_t task_stride =
      size_t(largest_group) * (shape_.num_heads / shape_.num_kv_heads) * count;
  const size_t bytes = num_tasks * task_stride * sizeof(Partial);
  if (partials_.size() < bytes) partials_ = Mapping(2 * bytes);
  Partial* partials = partials_.data<Partial>();  // [task][query][segment]

  pool_.run(num_tasks * count, [&](int index, int worker) {
    Query queries[kMaxQueries];
    const int task = index % num_tasks, segment = index / num_tasks;
    kernels_.attend_segment(make_task(layer, task, queries), first_segment + segment,
                            scratch_.data<AttentionScratch>()[worker],
                            partials + task * task_stride + segment, count);
  });
  pool_.run(num_tasks, [&](int task, int) {
    Query queries[kMaxQueries];
    const int num_queries = make_task(layer, task, queries).num_queries;
    for (int i = 0; i < num_queries; ++i) {
      kernels_.fold_segments(partials + task * task_stride + size_t(i) * count, count,
                             shape_.head_size, queries[i].out);
    }
  });
}

}  // namespace tokenmill

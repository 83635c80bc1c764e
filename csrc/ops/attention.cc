// Causal attention over a layer of the KV cache, and its division among threads.
#include <limits>

#include "ops/op.h"

namespace tokenmill {
namespace {

constexpr int kAllShared = std::numeric_limits<int>::max();
constexpr int kTasksPerThread = 4;      // Fewer would leave threads idle at the end.
constexpr size_t kMaxPartials = 32768;  // 66 MiB. Beyond that there are rows enough to share out.

// A row, as a member of a group.
struct Member {
  int row, position, end_seen;
  const int32_t* blocks;
  int shared;  // As in Query.

  std::span<const int32_t> full_blocks() const {
    return {blocks, size_t(position + 1) / kBlockSize};
  }
};

// The rows of a pass, in groups that begin with the same blocks, so that a group reads those
// blocks once. Layers with as many heads and one block table share it.
struct RowGroups {
  std::vector<Member> members;
  std::vector<int> starts;  // With the end of the last group.
  int num_segments = 0;     // Of the longest row.
  uint64_t rows_version = 0;

  int size() const { return int(starts.size()) - 1; }

  void arrange(const Pass& pass, int table, int max_members) {
    const auto member = [&](const Run& run, int index) {
      const int row = run.first_row + index;
      return Member{row, pass.rows[row].position, pass.rows[row].end_seen(), run.blocks(table),
                    index ? kAllShared : 0};
    };
    // Sorting runs by their blocks makes neighbours of those that share the most.
    std::vector<Run> runs = pass.runs;
    std::stable_sort(runs.begin(), runs.end(), [&](const Run& a, const Run& b) {
      return std::ranges::lexicographical_compare(member(a, a.num_rows - 1).full_blocks(),
                                                  member(b, b.num_rows - 1).full_blocks());
    });
    members.clear();
    starts.clear();
    num_segments = 0;
    for (const Run& run : runs) {
      for (int index = 0; index < run.num_rows; ++index) add(member(run, index), max_members);
    }
    starts.push_back(int(members.size()));
    rows_version = pass.rows_version;
  }

  void add(Member next, int max_members) {
    if (next.shared == 0 && !members.empty()) {
      const std::span<const int32_t> own = next.full_blocks();
      const auto differing = std::ranges::mismatch(own, members.back().full_blocks()).in1;
      // Tables that agree only behind their windows have nothing in common.
      if (differing != own.begin() && differing[-1] != kNoBlock)
        next.shared = kBlockSize * int(differing - own.begin());
    }
    if (next.shared == 0 || int(members.size()) - starts.back() == max_members) {
      starts.push_back(int(members.size()));
    }
    members.push_back(next);
    num_segments = std::max(num_segments, divide_up(next.end_seen, kSegmentSize));
  }
};

struct AttentionMemory {
  Mapping workers, partials;
};

class Attention : public Op {
 public:
  Attention(const Record& record, OpContext& context)
      : kernels_(context.kernels),
        cache_(context.cache),
        scratch_(context.shared<AttentionMemory>()),
        q_(context.columns(record, "q")),
        out_(context.columns(record, "out")),
        layer_(record.integer("layer")),
        kv_(cache_.shape(layer_)),
        heads_per_kv_(q_.width / (kv_.num_heads * kv_.head_size)),
        groups_by_table_(
            context.shared<std::map<int, RowGroups>>({float(kv_.num_heads), float(heads_per_kv_)})),
        scale_(record.number("scale")),
        soft_cap_(record.has("soft_cap") ? record.number("soft_cap") : 0),
        window_(record.has("window") ? record.integer("window") : kNoWindow),
        first_(record.has("first") ? record.integer("first") : 0),
        both_ways_(record.has("both_ways") && record.integer("both_ways")) {
    require(q_.width == num_heads() * kv_.head_size && out_.width == q_.width,
            "queries, keys and values do not fit together");
    require(heads_per_kv_ <= kMaxQueries, "more than 96 query heads share one KV head");
    if (record.has("q_rotated.buffer")) q_rotated_ = context.columns(record, "q_rotated");
    require(q_rotated_.width == num_heads() * kv_.rotated_size,
            "the rotated parts of queries and keys do not fit together");
    require(window_ > 0, "a window must be positive");
    require(first_ >= 0, "the first position is negative");
    if (record.has("sinks")) {
      sinks_ = record.vector("sinks");
      require(sinks_.size() == size_t(num_heads()), "there must be one sink for each query head");
    }
    context.cache.add_reader(layer_, window_);
    scratch_.workers.reserve(context.num_workers * sizeof(AttentionScratch));
  }

  void run(Pass& pass) override {
    ThreadPool& pool = *pass.pool;
    const int enough_tasks = kTasksPerThread * pool.size();
    groups_ = &groups_by_table_[cache_.group(layer_)];
    if (groups_->rows_version != pass.rows_version) {
      const int even_share = divide_up(pass.num_rows() * num_heads(), enough_tasks);
      const int max_queries =
          std::min(kMaxQueries, round_up(even_share, kernels_.query_tile_height));
      groups_->arrange(pass, cache_.group(layer_), std::max(1, max_queries / heads_per_kv_));
    }
    const int num_tasks = groups_->size() * kv_.num_heads;
    const size_t most_partials = pass.rows.size() * num_heads() * groups_->num_segments;
    if (pool.size() > 1 && num_tasks < enough_tasks && groups_->num_segments > 1 &&
        most_partials <= kMaxPartials) {
      return attend_by_segments(pool, num_tasks);
    }
    pool.run(num_tasks, [&](int task, int worker) {
      Query queries[kMaxQueries];
      kernels_.attend(make_task(task, queries), scratch_of(worker));
    });
  }

 private:
  int num_heads() const { return kv_.num_heads * heads_per_kv_; }
  AttentionScratch& scratch_of(int worker) const {
    return scratch_.workers.data<AttentionScratch>()[worker];
  }

  // A group's heads are consecutive tasks, which the kernel's prefetching counts on.
  AttentionTask make_task(int task, Query* queries) const {
    const int group = task / kv_.num_heads, kv_head = task % kv_.num_heads;
    int count = 0;
    for (int m = groups_->starts[group]; m < groups_->starts[group + 1]; ++m) {
      const Member& member = groups_->members[m];
      for (int head = 0; head < heads_per_kv_; ++head) {
        const int query_head = kv_head * heads_per_kv_ + head, column = query_head * kv_.head_size;
        queries[count++] = {
            .q = q_.row(member.row) + column,
            .out = out_.row(member.row) + column,
            .blocks = member.blocks,
            .begin = std::max(std::min(first_, member.position), member.position + 1 - window_),
            .end = both_ways_ ? member.end_seen : member.position + 1,
            .shared = head == 0 ? member.shared : kAllShared,
            .sink = sinks_.empty() ? nullptr : &sinks_[query_head],
            .rotated = q_rotated_.row(member.row) + query_head * kv_.rotated_size,
        };
      }
    }
    return {.queries = queries,
            .num_queries = count,
            .cache = cache_.head(layer_, kv_head),
            .block_stride = cache_.block_bytes(),
            .head_size = kv_.head_size,
            .scale = scale_,
            .soft_cap = soft_cap_,
            .rotated_size = kv_.rotated_size};
  }

  // A few long rows would not keep every thread busy, so each segment becomes a task.
  void attend_by_segments(ThreadPool& pool, int num_tasks) {
    int largest_group = 0;
    for (int group = 0; group < groups_->size(); ++group) {
      largest_group = std::max(largest_group, groups_->starts[group + 1] - groups_->starts[group]);
    }
    const int earliest = std::ranges::min(groups_->members, {}, &Member::position).position;
    const int first_segment = std::max(0, earliest + 1 - window_) / kSegmentSize;
    const int count = groups_->num_segments - first_segment;
    const size_t task_stride = size_t(largest_group) * heads_per_kv_ * count;
    scratch_.partials.reserve(num_tasks * task_stride * sizeof(Partial));
    Partial* partials = scratch_.partials.data<Partial>();  // [task][query][segment]

    pool.run(num_tasks * count, [&](int index, int worker) {
      Query queries[kMaxQueries];
      const int task = index % num_tasks, segment = index / num_tasks;
      kernels_.attend_segment(make_task(task, queries), first_segment + segment, scratch_of(worker),
                              partials + task * task_stride + segment, count);
    });
    pool.run(num_tasks, [&](int task, int) {
      Query queries[kMaxQueries];
      const int num_queries = make_task(task, queries).num_queries;
      for (int i = 0; i < num_queries; ++i) {
        kernels_.fold_segments(partials + task * task_stride + size_t(i) * count, count,
                               kv_.head_size, queries[i]);
      }
    });
  }

  const Kernels& kernels_;
  const KvCache& cache_;
  AttentionMemory& scratch_;
  View q_, out_, q_rotated_{};  // The last has columns only over a latent.
  int layer_;
  KvShape kv_;
  int heads_per_kv_;
  std::map<int, RowGroups>& groups_by_table_;
  RowGroups* groups_ = nullptr;
  float scale_, soft_cap_;
  int window_, first_;
  bool both_ways_;
  std::vector<float> sinks_;
};

const RegisterOp<Attention> kAttentionOp("Attention");

}  // namespace
}  // namespace tokenmill

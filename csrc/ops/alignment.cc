// Reports where in a sound some heads of a decoder look, which is what times its words.
//
// Order: a score adds the products of each pair of dimensions, ascending.
#include <cstring>
#include <limits>

#include "ops/op.h"

namespace tokenmill {
namespace {

class Alignment : public Op {
 public:
  Alignment(const Record& record, OpContext& context)
      : kernels_(context.kernels),
        q_(context.columns(record, "q")),
        heads_(record.vector("heads").begin(), record.vector("heads").end()),
        head_size_(record.integer("head_size")),
        first_head_(record.integer("first_head")),
        length_(record.integer("span_positions")),
        width_(round_up(length_, kRunSize)),
        scale_(record.number("scale")) {
    require(head_size_ > 0 && head_size_ % kLanes == 0 && head_size_ <= kMaxHeadSize &&
                first_head_ >= 0 && length_ > 0,
            "the alignment heads have no valid shape");
    for (const int head : heads_) {
      require(head >= 0 && head < q_.width / head_size_, "an alignment head does not exist");
    }
    scores_.resize(size_t(context.num_workers) * width_);
  }

  void run(Pass& pass) override {
    asking_.clear();
    for (PendingDraw& pending : pass.draws) {
      if (!count_for(pending)) continue;
      require(pass.rows[pending.row].span, "the model needs a span to attend to");
      pending.vector.resize(pending.vector.size() + heads_.size() * count_for(pending));
      asking_.push_back(&pending);
    }
    const int num_heads = int(heads_.size());
    if (asking_.empty()) return;
    pass.pool->run(int(asking_.size()) * num_heads, [&](int task, int worker) {
      PendingDraw& pending = *asking_[task / num_heads];
      const int head = heads_[task % num_heads], count = count_for(pending);
      float* scores = &scores_[size_t(worker) * width_];
      score(q_.row(pending.row) + head * head_size_, pass.rows[pending.row].span->encoded, head,
            scores);
      const float top = scores[kernels_.argmax(scores, width_)];
      kernels_.exponentiate(scores, width_, top, 1, kUnseen, 0, scores);
      const float total = kernels_.sum_at_least(scores, width_, 0);
      const auto out = pending.vector.end() - (num_heads - task % num_heads) * count;
      std::transform(scores, scores + count, out, [&](float weight) { return weight / total; });
    });
  }

 private:
  static constexpr float kUnseen = -std::numeric_limits<float>::infinity();

  int count_for(const PendingDraw& pending) const {
    return std::min(pending.draw->sampling->aligned_positions, length_);
  }

  // A block starts with its keys, by pair of dimensions and then by position, and their scales.
  // The query must be mixed as they were, in kernels/attention_codes.h.
  void score(const float* query, std::span<const uint8_t> sheet, int head, float* scores) const {
    const size_t block_bytes = KvShape{1, head_size_}.head_bytes();
    const size_t num_blocks = divide_up(length_, kBlockSize);
    const size_t first_block = (first_head_ + head) * num_blocks;
    require((first_block + num_blocks) * block_bytes <= sheet.size(), "a sheet is too short");
    float q[kMaxHeadSize];
    kernels_.mix_head(query, head_size_, q, 1.0f / kLanes);
    for (size_t block = 0; block < num_blocks; ++block) {
      const uint8_t* at = sheet.data() + (first_block + block) * block_bytes;
      float sums[kBlockSize] = {}, scales[kBlockSize];
      for (int d = 0; d < head_size_; d += 2) {
        int32_t pairs[kBlockSize];
        std::memcpy(pairs, at, sizeof(pairs));
        at += sizeof(pairs);
        for (int i = 0; i < kBlockSize; ++i) {
          sums[i] += q[d] * float(pairs[i] << 16 >> 16) + q[d + 1] * float(pairs[i] >> 16);
        }
      }
      std::memcpy(scales, at, sizeof(scales));
      for (int i = 0; i < kBlockSize; ++i) {
        scores[block * kBlockSize + i] = sums[i] * scales[i] * scale_;
      }
    }
    std::fill(scores + length_, scores + width_, kUnseen);
  }

  const Kernels& kernels_;
  View q_;
  std::vector<int> heads_;
  int head_size_, first_head_, length_, width_;
  float scale_;
  std::vector<float> scores_;  // A row for each worker.
  std::vector<PendingDraw*> asking_;
};

const RegisterOp<Alignment> kAlignmentOp("Alignment");

}  // namespace
}  // namespace tokenmill

// A drafting head's logits and draws, where a row scores only its best groups of the vocabulary.
#include <cmath>
#include <limits>
#include <numeric>

#include "ops/matmul.h"
#include "ops/op.h"
#include "ops/sampler.h"

namespace tokenmill {
namespace {

class CentroidLogits : public Op {
 public:
  CentroidLogits(const Record& record, OpContext& context)
      : kernels_(context.kernels),
        matmul_(context.shared<Matmul>()),
        head_(context.matrix(record, "head")),
        x_(context.buffer(record, "x")),
        scores_(context.columns(record, "scores")),
        top_k_(record.integer("top_k")),
        vocab_size_(context.limits.vocab_size),
        group_size_(head_.outputs() / scores_.width),
        groups_(scores_.width),
        sampler_(kernels_, vocab_size_) {
    require(!head_.gated() && head_.inputs() == x_.width && head_.bands().size() == 1 &&
                head_.num_experts() == 1,
            "the output head does not fit its buffer");
    require(top_k_ > 0 && top_k_ <= scores_.width && head_.outputs() % scores_.width == 0,
            "the centroids do not fit the vocabulary");
    for (const float token : record.vector("tokens")) {
      require(token >= 0 && token < float(head_.outputs()), "a token is out of range");
      tokens_.push_back(int(token));
    }
    require(tokens_.size() == size_t(head_.outputs()), "each row of the head needs a token");
    // A group that starts inside a strip takes one more.
    group_stride_ = round_up(group_size_, kStripWidth) + kStripWidth;
    const size_t width = round_up(vocab_size_, kRunSize);
    memory_ = Mapping((width + top_k_ * group_stride_) * sizeof(float));
    logits_ = memory_.data<float>();
    products_ = std::fill_n(logits_, width, kUnscored);
  }

  void run(Pass& pass) override {
    for (const PendingDraw& pending : pass.draws) {
      bool is_finite = choose_groups(scores_.row(pending.row)), has_token = false;
      multiply(pass, pending.row);
      pass.lap(&OpSeconds::first);
      for_each_token([&](int token, float logit) {
        logits_[token] = logit;
        is_finite &= std::isfinite(logit);
        has_token = true;
      });
      if (pass.logits) {
        std::copy_n(logits_, vocab_size_, pass.logits + pass.results.size() * vocab_size_);
      }
      Drawn& drawn = pass.results.emplace_back();
      drawn.token = kNotFinite;
      if (is_finite && has_token)
        drawn = sampler_.draw(logits_, *pending.chunk, *pending.draw, pass.pool);
      for_each_token([&](int token, float) { logits_[token] = kUnscored; });
      pass.lap(&OpSeconds::second);
    }
  }

 private:
  static constexpr float kUnscored = -std::numeric_limits<float>::infinity();

  // Puts the best groups first. Scores that are not finite have no order.
  bool choose_groups(const float* scores) {
    std::iota(groups_.begin(), groups_.end(), 0);
    if (!std::all_of(scores, scores + scores_.width, [](float x) { return std::isfinite(x); }))
      return false;
    std::ranges::partial_sort(groups_, groups_.begin() + top_k_, {},
                              [&](int group) { return std::pair(-scores[group], group); });
    return true;
  }

  void multiply(Pass& pass, int row) {
    bands_.assign(top_k_, head_.bands()[0]);
    items_.clear();
    for (int k = 0; k < top_k_; ++k) {
      const int first = groups_[k] * group_size_;
      PackedBand& band = bands_[k];
      band.strips = band.strip(first / kStripWidth);
      band.outputs = first % kStripWidth + group_size_;
      band.num_strips = divide_up(band.outputs, kStripWidth);
      const View out{products_ + k * group_stride_, group_stride_, band.outputs};
      items_.push_back({&band, {x_.row(row), x_.stride, x_.width}, out, {}});
    }
    matmul_.run(kernels_, pass, items_, 1);
  }

  // The head may have more rows than the tokenizer has tokens. Those are never drawn.
  template <class Use>
  void for_each_token(const Use& use) const {
    for (int k = 0; k < top_k_; ++k) {
      const int first = groups_[k] * group_size_;
      const float* logits = products_ + k * group_stride_ + first % kStripWidth;
      for (int i = 0; i < group_size_; ++i) {
        if (tokens_[first + i] < vocab_size_) use(tokens_[first + i], logits[i]);
      }
    }
  }

  const Kernels& kernels_;
  Matmul& matmul_;
  const PackedMatrix& head_;
  View x_, scores_;
  int top_k_, vocab_size_, group_size_;
  size_t group_stride_;
  std::vector<int> tokens_, groups_;
  Sampler sampler_;
  Mapping memory_;
  float *logits_, *products_;  // Between draws, no logit is scored.
  std::vector<PackedBand> bands_;
  std::vector<MatmulItem> items_;
};

const RegisterOp<CentroidLogits> kCentroidLogitsOp("CentroidLogits");

}  // namespace
}  // namespace tokenmill

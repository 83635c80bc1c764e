// The output head, and the draws from its logits.
#include <limits>
#include <optional>

#include "ops/adapted_matmul.h"
#include "ops/sampler.h"
#include "ops/screen.h"

namespace tokenmill {
namespace {

constexpr int kLogitRows = 48;  // At a time: a row of logits can take a megabyte.

class Logits : public Op {
 public:
  Logits(const Record& record, OpContext& context)
      : kernels_(context.kernels),
        head_(context.matrix(record, "head")),
        x_(context.buffer(record, "x")),
        vocab_size_(context.limits.vocab_size) {
    require(!head_.gated() && head_.inputs() == x_.width,
            "the output head does not fit its buffer");
    require(vocab_size_ <= head_.outputs(), "the vocabulary exceeds the model's");
    const size_t stride = round_up(head_.outputs(), kRunSize) + kLanes;
    memory_ = Mapping(kLogitRows * stride * sizeof(float));
    logits_ = {memory_.data<float>(), stride, vocab_size_};
    Epilogue epilogue{.scale = record.number("scale")};
    if (record.has("soft_cap")) {
      epilogue.activation = Activation::kSoftCap;
      epilogue.soft_cap = record.number("soft_cap");
    }
    product_.emplace(context, head_, x_, logits_, epilogue);
    if (record.has("screen")) {
      screen_.emplace(context, head_, format_named(record.text("screen")), x_, logits_, epilogue);
    }
    for (int worker = 0; worker < context.num_workers; ++worker) {
      samplers_.emplace_back(kernels_, vocab_size_);
    }
  }

  void run(Pass& pass) override {
    std::span<PendingDraw> left = pass.draws;
    product_->project_down(pass);
    for (int first = 0; first < pass.num_rows(); first += kLogitRows) {
      const int count = std::min(kLogitRows, pass.num_rows() - first);
      is_screened_ = screen_ && screen_->run(pass, samplers_[0]);
      if (!is_screened_) product_->run(pass, first, count);
      pass.lap(&OpSeconds::first);

      const auto end = std::ranges::lower_bound(left, first + count, {}, &PendingDraw::row);
      sample(pass, {left.begin(), end}, first, count);
      left = {end, left.end()};
      pass.lap(&OpSeconds::second);
    }
  }

  std::span<const uint8_t> weights() const override { return head_.bytes(); }

 private:
  void sample(Pass& pass, std::span<PendingDraw> draws, int first_row, int num_rows) {
    // The head may have more rows than the tokenizer has tokens. Those are never drawn.
    const int width = round_up(vocab_size_, kRunSize);
    bool is_finite[kLogitRows];
    std::fill_n(is_finite, num_rows, true);
    pass.pool->run(is_screened_ ? 0 : num_rows, [&](int row, int) {
      float *logits = logits_.row(row), *padding = logits + vocab_size_;
      std::fill(padding, logits + width, 0);
      is_finite[row] = kernels_.all_finite(logits, width);
      std::fill(padding, logits + width, -std::numeric_limits<float>::infinity());
    });

    const size_t base = pass.results.size();
    pass.results.resize(base + draws.size());
    const auto draw_one = [&](int index, int worker, ThreadPool* pool) {
      auto& [row, chunk, draw, vector] = draws[index];
      const float* logits = logits_.row(row - first_row);
      Drawn& result = pass.results[base + index];
      result.token = kNotFinite;
      if (is_finite[row - first_row]) result = samplers_[worker].draw(logits, *chunk, *draw, pool);
      result.vector = std::move(vector);
      if (pass.logits) std::copy_n(logits, vocab_size_, pass.logits + (base + index) * vocab_size_);
    };
    if (draws.size() == 1) return draw_one(0, 0, pass.pool);
    pass.pool->run(int(draws.size()),
                   [&](int index, int worker) { draw_one(index, worker, nullptr); });
  }

  const Kernels& kernels_;
  const PackedMatrix& head_;
  View x_, logits_;
  int vocab_size_;
  Mapping memory_;
  std::optional<AdaptedMatmul> product_;
  std::optional<Screen> screen_;
  bool is_screened_ = false;       // The current rows.
  std::vector<Sampler> samplers_;  // One for each worker.
};

const RegisterOp<Logits> kLogitsOp("Logits");

}  // namespace
}  // namespace tokenmill

// A drafting head's logits and draws. A guess need not be exact, so it reads only those strips of
// the output matrix that hold likely tokens.
#include <limits>

#include "ops/matmul.h"
#include "ops/op.h"
#include "ops/sampler.h"

namespace tokenmill {
namespace {

constexpr int kDraftRows = 16;  // At a time.

class DraftLogits : public Op {
 public:
  DraftLogits(const Record& record, OpContext& context)
      : kernels_(context.kernels),
        matmul_(context.shared<Matmul>()),
        head_(context.matrix(record, "head")),
        x_(context.buffer(record, "x")),
        scale_(record.number("scale")),
        vocab_size_(context.limits.vocab_size),
        width_(round_up(vocab_size_, kRunSize)),
        sampler_(kernels_, vocab_size_) {
    require(!head_.gated() && head_.inputs() == x_.width && head_.bands().size() == 1,
            "the output head does not fit its buffer");
    require(vocab_size_ <= head_.outputs(), "the vocabulary exceeds the model's");
    const size_t stride = round_up(head_.outputs(), kRunSize) + kLanes;
    memory_ = Mapping(kDraftRows * stride * sizeof(float));
    logits_ = {memory_.data<float>(), stride, vocab_size_};
  }

  void run(Pass& pass) override {
    choose_bands(pass);
    auto pending = pass.draws.begin();
    for (int first = 0; first < pass.num_rows(); first += kDraftRows) {
      const int count = std::min(kDraftRows, pass.num_rows() - first);
      items_.clear();
      for (const PackedBand& band : bands_) {
        const View x{x_.row(first), x_.stride, x_.width};
        const View out{logits_.data + band.first_output, logits_.stride, band.outputs};
        items_.push_back({&band, x, out, {.scale = scale_}});
      }
      matmul_.run(kernels_, pass, items_, count);
      pass.lap(&OpSeconds::first);
      for (; pending != pass.draws.end() && pending->row < first + count; ++pending) {
        draw(pass, *pending, logits_.row(pending->row - first));
      }
    }
  }

  std::span<const uint8_t> weights() const override { return head_.bytes(); }

 private:
  // The rows share each reading, so all get the ids that any of them asks for.
  void choose_bands(const Pass& pass) {
    const int num_strips = divide_up(vocab_size_, kStripWidth);
    is_wanted_.assign(num_strips, false);
    for (const Run& run : pass.runs) {
      const Table& ids = run.chunk->vocabulary;
      if (ids.empty()) is_wanted_.assign(num_strips, true);
      require(ids.size() % 2 == 0, "a run of ids has no end");
      for (size_t i = 0; i < ids.size(); i += 2) {
        require(ids[i] >= 0 && ids[i] < ids[i + 1] && ids[i + 1] <= vocab_size_,
                "a run of ids is out of range");
        std::fill(is_wanted_.begin() + ids[i] / kStripWidth,
                  is_wanted_.begin() + divide_up(ids[i + 1], kStripWidth), true);
      }
    }
    bands_.clear();
    for (int strip = 0; strip < num_strips; ++strip) {
      if (!is_wanted_[strip]) continue;
      if (strip == 0 || !is_wanted_[strip - 1]) {
        PackedBand& band = bands_.emplace_back(head_.bands()[0]);
        band.strips = band.strip(strip);
        band.first_output = strip * kStripWidth;
        band.num_strips = 0;
      }
      PackedBand& band = bands_.back();
      band.outputs = std::min(++band.num_strips * kStripWidth, head_.outputs() - band.first_output);
    }
  }

  void fill_unscored(float* logits, float value) const {
    int scored = 0;
    for (const PackedBand& band : bands_) {
      std::fill(logits + scored, logits + band.first_output, value);
      scored = std::min(band.first_output + band.outputs, vocab_size_);
    }
    std::fill(logits + scored, logits + width_, value);
  }

  void draw(Pass& pass, const PendingDraw& pending, float* logits) {
    fill_unscored(logits, 0);
    const bool is_finite = kernels_.all_finite(logits, width_);
    fill_unscored(logits, -std::numeric_limits<float>::infinity());
    if (pass.logits) {
      std::copy_n(logits, vocab_size_, pass.logits + pass.results.size() * vocab_size_);
    }
    pass.results.push_back(is_finite
                               ? sampler_.draw(logits, *pending.chunk, *pending.draw, pass.pool)
                               : Drawn{.token = kNotFinite, .top = {}});
  }

  const Kernels& kernels_;
  Matmul& matmul_;
  const PackedMatrix& head_;
  View x_, logits_;
  float scale_;
  int vocab_size_, width_;
  Mapping memory_;
  Sampler sampler_;
  std::vector<char> is_wanted_;  // For each strip.
  std::vector<PackedBand> bands_;
  std::vector<MatmulItem> items_;
};

const RegisterOp<DraftLogits> kDraftLogitsOp("DraftLogits");

}  // namespace
}  // namespace tokenmill

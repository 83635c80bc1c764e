// Looks up each row's token, or its position, in a table.
#include "ops/op.h"

namespace tokenmill {
namespace {

class Embed : public Op {
 public:
  Embed(const Record& record, OpContext& context)
      : kernels_(context.kernels),
        table_(context.matrix(record, "table")),
        out_(context.buffer(record, "out")),
        scale_(record.number("scale")),
        by_position_(record.flag("by_position")),
        entries_(context.num_workers, std::vector<float>(round_up(out_.width, kGroupSize))) {
    require(!table_.gated() && table_.inputs() == out_.width,
            "an embedding does not fit its buffer");
    StepLimits& limits = context.limits;
    if (by_position_) limits.num_positions = std::min(limits.num_positions, table_.outputs());
    require(by_position_ || limits.vocab_size <= table_.outputs(),
            "the vocabulary exceeds the model's");
  }

  void run(Pass& pass) override {
    pass.for_each_row([&](int row, int worker) {
      float *entry = entries_[worker].data(), *out = out_.row(row);
      table_.read_row(kernels_, by_position_ ? pass.rows[row].position : pass.rows[row].token,
                      entry);
      for (int k = 0; k < out_.width; ++k) out[k] = entry[k] * scale_ + (by_position_ ? out[k] : 0);
    });
  }

 private:
  const Kernels& kernels_;
  const PackedMatrix& table_;
  View out_;
  float scale_;
  bool by_position_;
  std::vector<std::vector<float>> entries_;  // One for each worker.
};

const RegisterOp<Embed> kEmbedOp("Embed");

}  // namespace
}  // namespace tokenmill

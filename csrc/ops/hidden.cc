// Hidden states on their way from a model to its drafting head, and from one guess to the next.
#include <cstring>

#include "ops/op.h"

namespace tokenmill {
namespace {

class ReadHidden : public Op {
 public:
  ReadHidden(const Record& record, OpContext& context) : out_(context.columns(record, "out")) {}

  void run(Pass& pass) override {
    const size_t bytes = out_.width * sizeof(float);
    for (int row = 0; row < pass.num_rows(); ++row) {
      const Chunk& chunk = *pass.run_of(row).chunk;
      require(chunk.hidden.size() == (chunk.end - chunk.start) * bytes,
              "a head needs a hidden state for each position");
      const int index = pass.rows[row].position - chunk.start;
      std::memcpy(out_.row(row), &chunk.hidden[index * bytes], bytes);
    }
  }

 private:
  View out_;
};

class KeepHidden : public Op {
 public:
  KeepHidden(const Record& record, OpContext& context) : x_(context.columns(record, "x")) {}

  void run(Pass& pass) override {
    const size_t bytes = x_.width * sizeof(float);
    for (const PendingDraw& pending : pass.draws) {
      const std::span<uint8_t> kept = pending.chunk->kept;
      const size_t from_end = (pending.chunk->end - pending.draw->position) * bytes;
      if (from_end > kept.size()) continue;
      std::memcpy(&kept[kept.size() - from_end], x_.row(pending.row), bytes);
    }
  }

 private:
  View x_;
};

const RegisterOp<ReadHidden> kReadHiddenOp("ReadHidden");
const RegisterOp<KeepHidden> kKeepHiddenOp("KeepHidden");

}  // namespace
}  // namespace tokenmill

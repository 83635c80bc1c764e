// Drops the rows that nobody draws from, in every buffer.
#include "ops/op.h"

namespace tokenmill {
namespace {

class SelectRows : public Op {
 public:
  SelectRows(const Record&, OpContext& context) : buffers_(context.buffers) {}

  void run(Pass& pass) override {
    runs_.clear();
    int kept = 0, previous = -1;
    for (PendingDraw& pending : pass.draws) {
      if (pending.row != previous) keep(pass, previous = pending.row, kept++);
      pending.row = kept - 1;
    }
    if (kept == pass.num_rows()) return;
    pass.rows.resize(kept);
    pass.runs.swap(runs_);
    ++pass.rows_version;
  }

 private:
  void keep(Pass& pass, int row, int place) {
    const Chunk* chunk = pass.run_of(row).chunk;
    if (runs_.empty() || runs_.back().chunk != chunk) runs_.push_back({place, 0, chunk});
    ++runs_.back().num_rows;
    if (row == place) return;
    pass.rows[place] = pass.rows[row];
    for (const View& buffer : buffers_) {
      std::copy_n(buffer.row(row), buffer.stride, buffer.row(place));
    }
  }

  const std::vector<View>& buffers_;
  std::vector<Run> runs_;
};

const RegisterOp<SelectRows> kSelectRowsOp("SelectRows");

}  // namespace
}  // namespace tokenmill

// A matmul with its bias, activation and gate, and each row's adapter.
#include "ops/matmul.h"
#include "ops/op.h"
#include "weights/adapter.h"

namespace tokenmill {
namespace {

struct AdapterScratch {
  std::vector<AdaptedRow> rows;
  std::vector<float> projected;
  std::vector<int> order;  // The rows, by adapter.
  std::vector<DownTask> tasks;
};

class Linear : public Op {
 public:
  Linear(const Record& record, OpContext& context)
      : kernels_(context.kernels),
        matmul_(context.shared<Matmul>()),
        scratch_(context.shared<AdapterScratch>()),
        matrix_(context.matrix(record, "parts")),
        x_(context.buffer(record, "x")) {
    const View out = context.buffer(record, "out");
    require(matrix_.inputs() == x_.width && matrix_.outputs() == out.width,
            "a matrix does not fit its buffers");
    if (record.has("bias")) bias_ = matrix_.arrange(record.vector("bias"));
    Epilogue epilogue = epilogue_of(record);
    epilogue.bias = bias_.empty() ? nullptr : bias_.data();
    epilogue.gated = matrix_.gated();
    // It would turn the zeros past the last column into halves.
    require(epilogue.activation != Activation::kSigmoid || out.width % kLanes == 0,
            "a matmul with a sigmoid must fill whole vectors of 16");
    items_ = matmul_items(matrix_, x_, out, epilogue);
  }

  void run(Pass& pass) override {
    const AdaptedRow* adapted = project_down(pass) ? scratch_.rows.data() : nullptr;
    for (MatmulItem& item : items_) item.epilogue.adapted = adapted;
    matmul_.run(kernels_, pass, items_, pass.num_rows());
  }

  std::span<const uint8_t> weights() const override { return matrix_.bytes(); }

 private:
  static constexpr int kTaskRows = 16, kTaskRank = 8;

  const LowRank* change_of(const Run& run) const {
    if (!run.chunk->adapter) return nullptr;
    const auto found = run.chunk->adapter->changes.find(&matrix_);
    return found == run.chunk->adapter->changes.end() ? nullptr : &found->second;
  }

  void add_tasks(const LowRank& change, std::span<const int> rows, size_t stride) {
    for (size_t first = 0; first < rows.size(); first += kTaskRows) {
      for (int rank = 0; rank < change.rank; rank += kTaskRank) {
        scratch_.tasks.push_back({.x = x_.data,
                                  .down = &change.down[size_t(rank) * change.depth],
                                  .rows = &rows[first],
                                  .out = &scratch_.projected[rank],
                                  .x_stride = x_.stride,
                                  .out_stride = stride,
                                  .num_rows = std::min(kTaskRows, int(rows.size() - first)),
                                  .rank = std::min(kTaskRank, change.rank - rank),
                                  .depth = change.depth});
      }
    }
  }

  // False if no row's adapter changes this matrix.
  bool project_down(Pass& pass) {
    size_t stride = 0;
    for (const Run& run : pass.runs) {
      if (const LowRank* change = change_of(run)) stride = std::max<size_t>(stride, change->rank);
    }
    if (!stride) return false;
    AdapterScratch& s = scratch_;
    s.rows.assign(pass.num_rows(), {});
    s.projected.resize(pass.num_rows() * stride);
    s.tasks.clear();
    s.order.clear();
    s.order.reserve(pass.num_rows());  // Tasks point into it.
    // All the rows of an adapter share each reading of it.
    for (auto run = pass.runs.begin(); run != pass.runs.end(); ++run) {
      const LowRank* change = s.rows[run->first_row].panels ? nullptr : change_of(*run);
      if (!change) continue;
      const size_t first = s.order.size();
      for (const Run& other : std::span(run, pass.runs.end())) {
        if (other.chunk->adapter != run->chunk->adapter) continue;
        for (int row = other.first_row; row < other.first_row + other.num_rows; ++row) {
          s.rows[row] = {change->panels.data(), &s.projected[row * stride]};
          s.order.push_back(row);
        }
      }
      add_tasks(*change, std::span(s.order).subspan(first), stride);
    }
    pass.pool->run(int(s.tasks.size()),
                   [&](int task, int) { kernels_.project_down(s.tasks[task]); });
    return true;
  }

  const Kernels& kernels_;
  Matmul& matmul_;
  AdapterScratch& scratch_;
  const PackedMatrix& matrix_;
  View x_;
  std::vector<float> bias_;
  std::vector<MatmulItem> items_;
};

const RegisterOp<Linear> kLinearOp("Linear");

}  // namespace
}  // namespace tokenmill

#include "ops/adapted_matmul.h"

namespace tokenmill {
namespace {

constexpr int kDownTaskRows = 16, kDownTaskRank = 8;

const MatrixChange* product_change(const Run& run, const PackedMatrix& matrix) {
  return run.chunk->adapter ? run.chunk->adapter->product(matrix) : nullptr;
}

}  // namespace

void DownProjections::add_tasks(const LowRank& change, View x, std::span<const int> rows,
                                size_t stride) {
  for (size_t first = 0; first < rows.size(); first += kDownTaskRows) {
    for (int rank = 0; rank < change.rank; rank += kDownTaskRank) {
      tasks_.push_back({.x = x.data,
                        .down = &change.down[size_t(rank) * change.depth],
                        .rows = &rows[first],
                        .out = &projected_[rank],
                        .x_stride = x.stride,
                        .out_stride = stride,
                        .num_rows = std::min(kDownTaskRows, int(rows.size() - first)),
                        .rank = std::min(kDownTaskRank, change.rank - rank),
                        .depth = change.depth});
    }
  }
}

const AdaptedRow* DownProjections::of_pass(const Kernels& kernels, Pass& pass,
                                           const PackedMatrix& matrix, View x) {
  const auto change_of = [&](const Run& run) {
    const MatrixChange* change = product_change(run, matrix);
    return change ? change->low_rank() : nullptr;
  };
  size_t stride = 0;
  for (const Run& run : pass.runs) {
    if (const LowRank* change = change_of(run)) stride = std::max<size_t>(stride, change->rank);
  }
  if (!stride) return nullptr;
  pass.finish_deferred();
  rows_.assign(pass.num_rows(), {});
  projected_.resize(pass.num_rows() * stride);
  tasks_.clear();
  order_.clear();
  order_.reserve(pass.num_rows());  // Tasks point into it.
  // All the rows of an adapter share each reading of it.
  for (auto run = pass.runs.begin(); run != pass.runs.end(); ++run) {
    const LowRank* change = rows_[run->first_row].panels ? nullptr : change_of(*run);
    if (!change) continue;
    const size_t first = order_.size();
    for (const Run& other : std::span(run, pass.runs.end())) {
      if (other.chunk->adapter != run->chunk->adapter) continue;
      for (int row = other.first_row; row < other.first_row + other.num_rows; ++row) {
        rows_[row] = {change->panels.data(), &projected_[row * stride]};
        order_.push_back(row);
      }
    }
    add_tasks(*change, x, std::span(order_).subspan(first), stride);
  }
  pass.pool->run(int(tasks_.size()), [&](int task, int) { kernels.project_down(tasks_[task]); });
  return rows_.data();
}

const AdaptedRow* DownProjections::of_visits(const Kernels& kernels, Pass& pass,
                                             std::span<const Visit> visits) {
  size_t stride = 0;
  for (const auto& [x, change] : visits) {
    if (change) stride = std::max<size_t>(stride, change->rank);
  }
  if (!stride) return nullptr;
  rows_.assign(visits.size(), {});
  projected_.resize(visits.size() * stride);
  pass.pool->run(int(visits.size()), [&](int index, int) {
    const auto& [x, change] = visits[index];
    if (!change) return;
    const int row = 0;
    float* out = &projected_[index * stride];
    kernels.project_down({x, change->down.data(), &row, out, 0, 0, 1, change->rank, change->depth});
    rows_[index] = {change->panels.data(), out};
  });
  return rows_.data();
}

AdaptedMatmul::AdaptedMatmul(OpContext& context, const PackedMatrix& matrix, View x, View out,
                             Epilogue epilogue)
    : kernels_(context.kernels),
      matmul_(context.shared<Matmul>()),
      projections_(context.shared<DownProjections>()),
      matrix_(matrix),
      x_(x),
      out_(out),
      epilogue_(epilogue),
      items_(matmul_items(matrix, x, out, epilogue)) {}

void AdaptedMatmul::run(Pass& pass, int first, int count) {
  spans_.clear();
  for (const Run& run : pass.runs) {
    const int begin = std::max(first, run.first_row);
    const int end = std::min(first + count, run.first_row + run.num_rows);
    if (begin >= end) continue;
    const MatrixChange* change = product_change(run, matrix_);
    if (change && !change->own && change->bias.empty()) change = nullptr;
    if (spans_.empty() || spans_.back().change != change) spans_.push_back({begin, end, change});
    spans_.back().end = end;
  }
  // The model's matrix is read once, if the others' results can then be written over its own.
  if (epilogue_.combine == Combine::kReplace) {
    Span usual{first + count, first, nullptr};
    for (const Span& span : spans_) {
      if (!span.change) usual = {std::min(usual.begin, span.begin), span.end, nullptr};
    }
    if (usual.begin < usual.end) multiply(pass, usual, first);
    std::erase_if(spans_, [](const Span& span) { return !span.change; });
  }
  for (const Span& span : spans_) multiply(pass, span, first);
}

void AdaptedMatmul::multiply(Pass& pass, const Span& span, int first) {
  if (const MatrixChange* change = span.change) {
    Epilogue epilogue = epilogue_;
    if (!change->bias.empty()) epilogue.bias = change->bias.data();
    moved_items_ = matmul_items(change->own ? change->own->matrix : matrix_, x_, out_, epilogue);
  } else {
    moved_items_ = items_;
  }
  for (MatmulItem& item : moved_items_) {
    item.x.data = item.x.row(span.begin);
    item.out.data = item.out.row(span.begin - first);
    item.epilogue.adapted = adapted_ ? adapted_ + span.begin : nullptr;
  }
  matmul_.run(kernels_, pass, moved_items_, span.end - span.begin);
}

}  // namespace tokenmill

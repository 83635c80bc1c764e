// A copy of the output matrix in fewer bits. With a bound on its error, it shows which strips can
// matter to a greedy or top-k draw, and only those are computed exactly. docs/reference/screen.md
// derives the bound.
#pragma once

#include <atomic>
#include <span>
#include <vector>

#include "ops/matmul.h"
#include "ops/op.h"
#include "ops/sampler.h"

namespace tokenmill {

class Screen {
 public:
  // The width of `logits` is the vocabulary's size.
  Screen(OpContext& context, const PackedMatrix& head, Format format, View x, View logits,
         Epilogue epilogue);

  // If it returns true, each row's logits are finite and exact, or else minus infinity where they
  // could not change its draw. Otherwise the whole matrix is needed.
  bool run(Pass& pass, Sampler& sampler);

 private:
  // With more, arithmetic takes longer than reading the matrix.
  static constexpr int kMaxRows = 4;

  struct ScreenedRow {
    std::vector<uint8_t> tile;  // As the matrix multiplies it.
    float length, slack;        // What a column's error and its length are multiplied by.
    std::vector<float> tops;    // For each strip, a value that no allowed token's logit exceeds.
  };

  bool suits(const Pass& pass) const;
  void grow(ThreadPool& pool);
  void copy_strip(int strip, std::vector<float>& scratch);
  void round_for(const PackedBand& band, const float* x, std::span<uint8_t> prepared,
                 float* out) const;
  bool round_row(int row);
  void multiply_roughly(Pass& pass);
  bool find_tops(const Pass& pass);
  float top_of(int row, int strip, const Draw& draw) const;
  void want_likeliest(int row, const Draw& draw);
  void want(int row, int strip);
  bool compute_wanted(ThreadPool& pool);
  bool is_finite(int row, int strip) const;

  const Kernels& kernels_;
  Matmul& matmul_;
  std::atomic<size_t>& unwritten_bytes_;
  const PackedMatrix& head_;
  const PackedBand& exact_;
  PackedBand rough_;       // It has the strips that have been copied so far.
  PackedBand identity_{};  // For an imported format.
  View x_, logits_, rounded_;
  Epilogue epilogue_;
  int num_strips_;        // Those that hold tokens.
  float strips_due_ = 0;  // To be copied, once there is one for each worker.
  Mapping memory_;
  Arena row_memory_;
  std::vector<float> input_scales_;
  std::vector<float> errors_, lengths_;      // Of each column.
  std::vector<std::vector<float>> scratch_;  // One for each worker.

  ScreenedRow rows_[kMaxRows];
  std::vector<uint8_t> wanted_, computed_;  // For each strip, a bit for each row.
  std::vector<int> queue_, order_;
  int rest_ = 0, last_rest_ = 0;  // Passes to sit out, after one in which too much got through.
};

}  // namespace tokenmill

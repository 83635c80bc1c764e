// A matrix in a checkpoint's file. It is read, not mapped: a mapping would count as our memory,
// and would turn a file that shrinks into a crash.
#pragma once

#include <cstdio>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "weights/formats.h"

namespace tokenmill {

constexpr int kMaxWidth = 1 << 22;  // Of any matrix or buffer; keeps index arithmetic in an int.
constexpr int kMaxExperts = 1024;

// These two are the records of tokenmill.checkpoint.tensors.
struct StoredScales {
  std::string path;
  int64_t offset;
  std::string dtype;
  int rows, columns;
};

struct StoredMatrix {
  std::string name, path;
  int64_t offset;
  std::string dtype;
  int outputs, inputs;
  bool transposed = false;
  int interleaved_heads = 0;
  std::optional<StoredScales> scales{};
  std::vector<int32_t> order{};
};

// The matrix that lies `index` places behind this one, in a tensor that stacks them.
StoredMatrix stacked_matrix(StoredMatrix first, int index);

Format format_named(const std::string& name);

// The format whose stored form `MatrixReader` hands out for this type of tensor.
Format format_read_from(const std::string& dtype);

float half_to_float(uint16_t bits);

class MatrixReader {
 public:
  explicit MatrixReader(const StoredMatrix& matrix);

  const StoredMatrix& matrix() const { return matrix_; }
  Format format() const { return format_; }
  float factor() const { return factor_; }  // Of a whole NVFP4 matrix, which its rows leave out.
  size_t row_bytes() const { return row_bytes_; }

  // The rows of `count` outputs, one after the other: floats, or blocks as GGUF has them. They
  // lie in `scratch`. Floats that are NaN or infinite are refused.
  const uint8_t* read_rows(int first, int count, std::vector<uint8_t>& scratch) const;

  [[noreturn]] void fail_as_damaged() const;

 private:
  using File = std::unique_ptr<FILE, int (*)(FILE*)>;

  File open(const std::string& path) const;
  void read_at(const File& file, int64_t offset, size_t bytes, uint8_t* out) const;
  void read_scales(const StoredScales& scales);
  void read_stored_rows(int first, int count, uint8_t* out) const;
  void read_run(int first, int step, int count, uint8_t* out, uint8_t* spare) const;
  void apply_scales(int row, const uint8_t* stored, uint8_t* out) const;
  [[noreturn]] void fail(const std::string& cause) const;

  const StoredMatrix& matrix_;
  Format format_;
  size_t row_bytes_, stored_row_bytes_;
  float factor_ = 1;
  File file_;
  std::vector<uint8_t> transposed_;  // The whole matrix, if its rows are not contiguous.
  std::vector<uint8_t> scales_;      // The whole table, as stored.
};

}  // namespace tokenmill

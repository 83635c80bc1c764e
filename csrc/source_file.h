// Rows of a matrix in a checkpoint. It is read, not mapped: a mapping would count as our memory,
// and would turn a file that shrinks into a crash.
#pragma once

#include <cstdio>
#include <memory>
#include <vector>

#include "weights.h"

namespace tokenmill {

class SourceFile {
 public:
  explicit SourceFile(const Source& source);

  // Writes the weights of `count` outputs, one after the other. Refuses NaN and infinity.
  void read_rows(int first, int count, uint8_t* out) const;

  const Source& source() const { return source_; }
  size_t row_bytes() const { return source_.inputs * element_bytes_; }

 private:
  void read_at(int64_t offset, size_t bytes, uint8_t* out) const;
  [[noreturn]] void fail(const std::string& cause) const;

  const Source& source_;
  size_t element_bytes_;
  std::unique_ptr<FILE, int (*)(FILE*)> file_;
  std::vector<uint8_t> transposed_;  // The whole matrix, if its rows are not contiguous.
};

}  // namespace tokenmill

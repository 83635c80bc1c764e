// The rows of a pass, and the buffers that hold their values.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tokenmill {

struct Row {
  int token, position;
  const int32_t* blocks;  // The rows of one chunk point to the same table.
};

// Some columns of a buffer. Columns past a buffer's width, up to a whole group, are zero.
struct View {
  float* data;
  size_t stride;
  int width;

  float* row(int index) const { return data + index * stride; }
};

}  // namespace tokenmill

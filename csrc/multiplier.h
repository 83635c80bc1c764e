// Divides a matrix product among threads: by strips and by rows, never by inputs.
#pragma once

#include "kernels.h"
#include "memory.h"
#include "pool.h"
#include "rows.h"
#include "weights.h"

namespace tokenmill {

class Multiplier {
 public:
  Multiplier(const Kernels& kernels, Pool& pool) : kernels_(kernels), pool_(pool) {}

  // Copies or quantises the rows into tiles, for the next call of `multiply`.
  void prepare(const Weights& weights, const View& x, int num_rows);
  void multiply(const Weights& weights, const View& out, const Epilogue& epilogue);

 private:
  const Kernels& kernels_;
  Pool& pool_;
  Mapping tiles_;
  int num_rows_ = 0, num_tiles_ = 0, tile_height_ = 0;
  size_t row_bytes_ = 0;
};

}  // namespace tokenmill

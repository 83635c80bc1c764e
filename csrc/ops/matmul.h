// One job of the thread pool over a list of matmuls. Threads divide strips and rows, never inputs.
#pragma once

#include <span>
#include <vector>

#include "runtime/memory.h"
#include "step/pass.h"
#include "weights/packed_matrix.h"

namespace tokenmill {

// out = epilogue(x * band)
struct MatmulItem {
  const PackedBand* band;
  View x, out;
  Epilogue epilogue;
};

// An item for each band of the matrix.
std::vector<MatmulItem> matmul_items(const PackedMatrix& matrix, View x, View out,
                                     Epilogue epilogue);

class Matmul {
 public:
  void run(const Kernels& kernels, Pass& pass, std::span<const MatmulItem> items, int num_rows);

 private:
  // Rows in the form that a format multiplies. Items that need the same ones share them.
  struct Tiles {
    const MatmulItem* item;
    size_t offset, row_bytes;
    int count, height;
  };

  // How an item is cut into tasks: blocks of rows, times runs of strips.
  struct Division {
    int tiles;  // An index of `tiles_`.
    int block_rows, tasks_per_block;
    int first_task;
  };

  int find_tiles(const Kernels& kernels, const MatmulItem& item, int num_rows);
  void prepare_rows(const Kernels& kernels, ThreadPool& pool, int num_rows);

  std::vector<Tiles> tiles_;
  std::vector<Division> divisions_;
  Mapping memory_;
};

}  // namespace tokenmill

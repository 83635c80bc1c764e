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
  // In a grouped job, the rows of `x` that it takes. Their results lie one after the other.
  std::span<const int> rows{};
};

// Of one row, in the form that the band multiplies.
size_t row_bytes(const PackedBand& band);

// An item for each band of the matrix.
std::vector<MatmulItem> matmul_items(const PackedMatrix& matrix, View x, View out,
                                     Epilogue epilogue);

// Each row of a pass in the form that a format multiplies, for rows that join many groups.
class PreparedRows {
 public:
  void prepare(const Kernels& kernels, const Pass& pass, const PackedBand& band, View x);
  const uint8_t* row(int index) const { return memory_.data() + index * row_bytes_; }

 private:
  Mapping memory_;
  size_t row_bytes_ = 0;
};

class Matmul {
 public:
  // Every item takes the first `num_rows` rows. The pass's deferred work is done first.
  void run(const Kernels& kernels, Pass& pass, std::span<const MatmulItem> items, int num_rows);

  // Every item takes its own `rows`, of which it has at least one. With `prepared`, which must
  // suit every item, they are copied from there.
  void run_grouped(const Kernels& kernels, Pass& pass, std::span<const MatmulItem> items,
                   const PreparedRows* prepared = nullptr);

 private:
  // Rows in the form that a format multiplies. Items that need the same ones share them.
  struct Tiles {
    const MatmulItem* item;
    size_t offset, row_bytes;
    int num_rows, count, height;
    int first_tile;  // Among those of the whole job.
    bool paired;     // As in MatmulTask.
  };

  // How an item is cut into tasks: blocks of rows, times runs of strips.
  struct Division {
    int tiles;  // An index of `tiles_`.
    int block_rows, tasks_per_block;
    int first_task;
  };

  void clear();
  int find_tiles(const Kernels& kernels, const MatmulItem& item, int num_rows);
  void divide(const Kernels& kernels, const MatmulItem& item, int num_rows, int num_workers);
  void fill_tiles(const Kernels& kernels, Pass& pass, const PreparedRows* prepared);
  void multiply(const Kernels& kernels, Pass& pass, std::span<const MatmulItem> items);
  void multiply_evenly(const Kernels& kernels, ThreadPool& pool, const MatmulItem& item) const;
  void multiply_part(const Kernels& kernels, const MatmulItem& item, const Tiles& tiles,
                     int first_row, int end_row, int first_strip, int end_strip) const;

  std::vector<Tiles> tiles_;
  std::vector<Division> divisions_;
  int num_tasks_ = 0;
  Mapping memory_;
};

}  // namespace tokenmill

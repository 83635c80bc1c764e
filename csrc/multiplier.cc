#include "multiplier.h"

#include <algorithm>

#include "check.h"
#include "dispatch.h"

namespace tokenmill {
namespace {

// A block of rows should stay in the second-level cache while the strips stream past it.
constexpr size_t kRowBlockBytes = 400 << 10;
// With fewer rows than this, reading the weights again would cost more than missing that cache.
constexpr int kMinBlockRows = 96;
// Enough work to hide the cost of claiming it, in bytes of weights times tiles.
constexpr size_t kTaskBytes = 64 << 10;
// Two streams, each long enough for the CPU's prefetcher to get ahead.
constexpr size_t kPairedTaskBytes = 256 << 10;

const bool kStreamingIsFast = streaming_is_fast();

}  // namespace

void Multiplier::prepare(const Weights& weights, const View& x, int num_rows) {
  const int depth = weights.depth();
  const bool quantized = weights.quantized(), shorts = weights.format_of(0) == Format::kInt16;
  num_rows_ = num_rows;
  num_tiles_ = divide_up(
      num_rows, quantized || shorts ? kernels_.int_tile_height : kernels_.float_tile_height);
  tile_height_ = divide_up(num_rows, num_tiles_);  // 16 rows are 8 + 8, not 12 + 4.
  row_bytes_ = depth / kGroupSize *
               (quantized ? sizeof(ByteGroup)
                : shorts  ? sizeof(ShortGroup)
                          : kGroupSize * sizeof(float));
  if (tiles_.size() < num_rows * row_bytes_) tiles_ = Mapping(2 * num_rows * row_bytes_);

  pool_.run(num_tiles_, [&](int index, int) {
    const int first = index * tile_height_, height = std::min(tile_height_, num_rows - first);
    uint8_t* tile = tiles_.data() + first * row_bytes_;
    for (int row = 0; row < height; ++row) {
      if (quantized) {
        kernels_.quantize_row(x.row(first + row), weights.input_scales(), depth, tile, row, height);
      } else {
        (shorts ? kernels_.round_row : kernels_.copy_row)(x.row(first + row), depth, tile, row,
                                                          height);
      }
    }
  });
}

void Multiplier::multiply(const Weights& weights, const View& out, const Epilogue& epilogue) {
  const int max_block_rows = std::max(kMinBlockRows, int(kRowBlockBytes / row_bytes_));
  const int block_tiles = divide_up(num_tiles_, divide_up(num_rows_, max_block_rows));
  const int num_blocks = divide_up(num_tiles_, block_tiles);
  const size_t strip_work = strip_bytes(weights.format_of(0), weights.depth()) * block_tiles;
  const int num_strips = weights.num_strips();
  int block_tasks = divide_up(num_strips, int(std::max<size_t>(1, kTaskBytes / strip_work)));
  if (num_rows_ == 1 && kernels_.pairs_strips) {
    const int task_strips = int(std::max<size_t>(2, kPairedTaskBytes / strip_work));
    const int tasks_each = divide_up(num_strips, task_strips * pool_.size());
    block_tasks = std::min(num_strips, tasks_each * pool_.size());
  }

  pool_.run(num_blocks * block_tasks, [&](int index, int) {
    const int first_row = index / block_tasks * block_tiles * tile_height_;
    const int64_t task = index % block_tasks;
    int strip = int(task * num_strips / block_tasks);
    const int end = int((task + 1) * num_strips / block_tasks);
    while (strip < end) {
      const int run_end = std::min(end, weights.end_of_run(strip));
      kernels_.multiply({
          .format = weights.format_of(strip),
          .strips = weights.strip(strip),
          .strip_bytes = strip_bytes(weights.format_of(strip), weights.depth()),
          .first_strip = strip,
          .num_strips = run_end - strip,
          .depth = weights.depth(),
          .tiles = tiles_.data() + first_row * row_bytes_,
          .row_bytes = row_bytes_,
          .num_rows = std::min(block_tiles * tile_height_, num_rows_ - first_row),
          .tile_height = tile_height_,
          .out = out.row(first_row),
          .out_stride = out.stride,
          .epilogue = epilogue,
          .bypass_cache = num_rows_ == 1 && kStreamingIsFast,
      });
      strip = run_end;
    }
  });
}

}  // namespace tokenmill

#include "ops/matmul.h"

#include <algorithm>

#include "targets/dispatch.h"

namespace tokenmill {
namespace {

// A block of rows should stay in the second-level cache while the strips stream past it.
constexpr size_t kRowBlockBytes = 400 << 10;
// With fewer rows than this, reading the weights again would cost more than missing that cache.
constexpr int kMinBlockRows = 96;
// Enough work to hide the cost of claiming it, in bytes of weights times tiles.
constexpr size_t kTaskBytes = 64 << 10;
// For a GEMV of two streams: each must be long enough for the CPU's prefetcher to get ahead.
constexpr size_t kPairedTaskBytes = 256 << 10;

const bool kStreamingIsFast = streaming_is_fast();

size_t row_bytes(const PackedBand& band) {
  const FormatInfo& format = band.info();
  if (format.rows == RowType::kFloats) return band.depth * sizeof(float);
  const size_t group_bytes = format.rows == RowType::kShorts         ? sizeof(ShortGroup)
                             : format.rows == RowType::kRotatedBytes ? sizeof(RotatedGroup)
                             : format.group_size == 16               ? sizeof(ByteGroup<16>)
                                                                     : sizeof(ByteGroup<32>);
  return band.depth / format.group_size * group_bytes;
}

bool need_same_rows(const MatmulItem& a, const MatmulItem& b) {
  const FormatInfo &first = a.band->info(), &second = b.band->info();
  return a.x.data == b.x.data && a.band->input_scales == b.band->input_scales &&
         first.rows == second.rows && first.group_size == second.group_size &&
         (first.rows != RowType::kBytes || first.center == second.center);
}

int count_tasks(const Kernels& kernels, const PackedBand& band, int num_rows, int block_tiles,
                int num_workers) {
  const size_t strip_work = band.strip_bytes * block_tiles;
  if (num_rows == 1 && kernels.gemv_strips > 1 && band.info().rows != RowType::kFloats) {
    const int task_strips = int(std::max<size_t>(2, kPairedTaskBytes / strip_work));
    const int tasks_each = divide_up(band.num_strips, task_strips * num_workers);
    return std::min(band.num_strips, tasks_each * num_workers);
  }
  return divide_up(band.num_strips, int(std::max<size_t>(1, kTaskBytes / strip_work)));
}

}  // namespace

std::vector<MatmulItem> matmul_items(const PackedMatrix& matrix, View x, View out,
                                     Epilogue epilogue) {
  std::vector<MatmulItem> items;
  for (const PackedBand& band : matrix.bands()) {
    items.push_back({&band, x, {out.data + band.first_output, out.stride, band.outputs}, epilogue});
    if (epilogue.bias) epilogue.bias += band.num_strips * kStripWidth;
  }
  return items;
}

int Matmul::find_tiles(const Kernels& kernels, const MatmulItem& item, int num_rows) {
  for (size_t index = 0; index < tiles_.size(); ++index) {
    if (need_same_rows(*tiles_[index].item, item)) return int(index);
  }
  const bool floats = item.band->info().rows == RowType::kFloats;
  const int count =
      divide_up(num_rows, floats ? kernels.float_tile_height : kernels.int_tile_height);
  const size_t offset =
      tiles_.empty() ? 0 : round_up(tiles_.back().offset + num_rows * tiles_.back().row_bytes, 64);
  // 16 rows are 8 + 8, not 12 + 4.
  tiles_.push_back({&item, offset, row_bytes(*item.band), count, divide_up(num_rows, count)});
  return int(tiles_.size()) - 1;
}

void Matmul::prepare_rows(const Kernels& kernels, ThreadPool& pool, int num_rows) {
  memory_.reserve(tiles_.back().offset + num_rows * tiles_.back().row_bytes);
  const int most_tiles = std::ranges::max(tiles_, {}, &Tiles::count).count;
  pool.run(most_tiles, [&](int index, int) {
    for (const Tiles& tiles : tiles_) {
      const PackedBand& band = *tiles.item->band;
      const int first = index * tiles.height, height = std::min(tiles.height, num_rows - first);
      for (int row = 0; row < height; ++row) {
        kernels.prepare_row(band.info(),
                            {.x = tiles.item->x.row(first + row),
                             .input_scales = band.input_scales,
                             .depth = band.depth,
                             .tile = memory_.data() + tiles.offset + first * tiles.row_bytes,
                             .row = row,
                             .height = height});
      }
    }
  });
}

void Matmul::run(const Kernels& kernels, Pass& pass, std::span<const MatmulItem> items,
                 int num_rows) {
  ThreadPool& pool = *pass.pool;
  tiles_.clear();
  divisions_.clear();
  int num_tasks = 0;
  for (const MatmulItem& item : items) {
    const int index = find_tiles(kernels, item, num_rows);
    const Tiles& tiles = tiles_[index];
    const int max_block_rows = std::max(kMinBlockRows, int(kRowBlockBytes / tiles.row_bytes));
    const int block_tiles = divide_up(tiles.count, divide_up(num_rows, max_block_rows));
    const int block_rows = block_tiles * tiles.height;
    const int tasks = count_tasks(kernels, *item.band, num_rows, block_tiles, pool.size());
    divisions_.push_back({index, block_rows, tasks, num_tasks});
    num_tasks += divide_up(num_rows, block_rows) * tasks;
  }
  prepare_rows(kernels, pool, num_rows);
  pass.lap(&OpSeconds::first);

  pool.read_ahead(pass.next_weights.data(), pass.next_weights.size());
  pool.run(num_tasks, [&](int index, int) {
    const auto division =
        std::ranges::upper_bound(divisions_, index, {}, &Division::first_task) - 1;
    const MatmulItem& item = items[division - divisions_.begin()];
    const PackedBand& band = *item.band;
    const Tiles& tiles = tiles_[division->tiles];
    const int own = index - division->first_task, per_block = division->tasks_per_block;
    const int first_row = own / per_block * division->block_rows;
    const int64_t task = own % per_block;
    const int strip = int(task * band.num_strips / per_block);
    (num_rows == 1 ? kernels.gemv : kernels.gemm)({
        .format = band.format,
        .strips = band.strip(strip),
        .strip_bytes = band.strip_bytes,
        .first_strip = strip,
        .num_strips = int((task + 1) * band.num_strips / per_block) - strip,
        .depth = band.depth,
        .tiles = memory_.data() + tiles.offset + first_row * tiles.row_bytes,
        .row_bytes = tiles.row_bytes,
        .num_rows = std::min(division->block_rows, num_rows - first_row),
        .tile_height = tiles.height,
        .out = item.out.row(first_row),
        .out_stride = item.out.stride,
        .outputs = band.outputs,
        .epilogue = item.epilogue,
        .bypass_cache = kStreamingIsFast,
    });
  });
}

}  // namespace tokenmill

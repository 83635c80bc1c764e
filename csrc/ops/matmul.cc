#include "ops/matmul.h"

#include <algorithm>
#include <cstring>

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
// Fewer rows than this are prepared sooner than other threads could start on them.
constexpr int kMinJobRows = 12;

const Hints kHints = fastest_hints();

// The inputs of a row that share a scale, or for floats a vector.
int row_group_size(const FormatInfo& format) {
  if (format.rows == RowType::kFloats) return kLanes;
  return format.group_size * (format.narrow == Narrow::kTwins ? 2 : 1);
}

// A tile holds the first group of each of its rows, then the second, and so on.
size_t group_bytes(const FormatInfo& format) {
  const int size = row_group_size(format);
  if (format.narrow == Narrow::kQuads)
    return size == 16 ? sizeof(QuadGroup<16>) : sizeof(QuadGroup<32>);
  if (format.narrow == Narrow::kTwins)
    return size == 32 ? sizeof(TwinGroups<32>) : sizeof(TwinGroups<64>);
  return format.rows == RowType::kFloats   ? kLanes * sizeof(float)
         : format.rows == RowType::kShorts ? sizeof(ShortGroup<kGroupSize>)
         : size == 64                      ? sizeof(ByteGroup<64>)
         : size == 16                      ? sizeof(ByteGroup<16>)
                                           : sizeof(ByteGroup<32>);
}

// Copies a tile of one row to place `row` of a taller one.
void copy_row(const uint8_t* from, size_t bytes, size_t group, uint8_t* tile, int row, int height) {
  constexpr size_t kPiece = 16;  // No group is smaller. A call of memcpy for each would be slow.
  uint8_t* to = tile + row * group;
  for (const uint8_t* end = from + bytes; from < end; from += group, to += height * group) {
    for (size_t at = 0; at + kPiece < group; at += kPiece) std::memcpy(to + at, from + at, kPiece);
    std::memcpy(to + group - kPiece, from + group - kPiece, kPiece);
  }
}

bool need_same_rows(const MatmulItem& a, const MatmulItem& b) {
  const FormatInfo &first = a.band->info(), &second = b.band->info();
  return a.x.data == b.x.data && a.band->input_scales == b.band->input_scales &&
         first.rows == second.rows && first.group_size == second.group_size &&
         first.narrow == second.narrow && first.center == second.center &&
         first.row_length == second.row_length && first.is_pairable == second.is_pairable &&
         std::ranges::equal(a.rows, b.rows);
}

int tile_height(const Kernels& kernels, const FormatInfo& format, int num_rows) {
  const int most = format.bits >= 16                 ? kernels.float_tile_height
                   : format.narrow == Narrow::kQuads ? kernels.quad_tile_height
                                                     : kernels.int_tile_height;
  // AMX computes whole tiles, and repays that only from about two of them on.
  if (kernels.byte_tile_height && format.bits <= 8 && format.narrow == Narrow::kNo &&
      2 * num_rows > 3 * kernels.byte_tile_height)
    return kernels.byte_tile_height;
  return divide_up(num_rows, divide_up(num_rows, most));  // 8 rows are 4 + 4, not 6 + 2.
}

bool gains_by_pairing(const Kernels& kernels, const FormatInfo& format, int num_rows) {
  if (!kernels.paired_tile_height || !format.is_pairable) return false;
  if (format.bits <= 8 && !kernels.mix_row) return false;
  // A format with sub-scales is unpacked in any case.
  return num_rows >= (format.sub_bits ? kLeastPairedRows / 2 : kLeastPairedRows);
}

int count_tasks(const Kernels& kernels, const PackedBand& band, int num_rows, int block_rows,
                int block_tiles, int num_workers) {
  const size_t strip_work = band.strip_bytes * block_tiles;
  if (num_rows == 1 && kernels.gemv_strips > 1 && band.info().rows != RowType::kFloats) {
    const int task_strips = int(std::max<size_t>(2, kPairedTaskBytes / strip_work));
    const int tasks_each = divide_up(band.num_strips, task_strips * num_workers);
    return std::min(band.num_strips, tasks_each * num_workers);
  }
  // Where the rows are too many for the cache, a few strips share each reading of them.
  const bool shares =
      band.info().rows != RowType::kFloats && block_rows * row_bytes(band) > kCachedRowBytes;
  const int least =
      shares ? std::clamp(band.num_strips / (2 * num_workers), 1, kMaxSharingStrips) : 1;
  return divide_up(band.num_strips, std::max(least, int(kTaskBytes / strip_work)));
}

// Whether whole strips would leave many workers waiting for the last few, as 50 do among 16.
bool gains_by_cutting_strips(int num_strips, int num_tiles, int num_workers) {
  return num_workers > 2 && 10 * divide_up(num_strips * num_tiles, num_workers) <
                                9 * divide_up(num_strips, num_workers) * num_tiles;
}

}  // namespace

size_t row_bytes(const PackedBand& band) {
  return band.depth / row_group_size(band.info()) * group_bytes(band.info());
}

std::vector<MatmulItem> matmul_items(const PackedMatrix& matrix, View x, View out,
                                     Epilogue epilogue) {
  require(matrix.num_experts() == 1, "only the experts op takes the matrices of experts");
  std::vector<MatmulItem> items;
  for (const PackedBand& band : matrix.bands()) {
    items.push_back({&band, x, {out.data + band.first_output, out.stride, band.outputs}, epilogue});
    epilogue.first_panel += 2 * band.num_strips;
    if (epilogue.bias) epilogue.bias += band.num_strips * kStripWidth;
  }
  return items;
}

void PreparedRows::prepare(const Kernels& kernels, const Pass& pass, const PackedBand& band,
                           View x) {
  row_bytes_ = row_bytes(band);
  memory_.reserve(pass.num_rows() * row_bytes_);
  pass.for_each_row([&](int row, int) {
    kernels.prepare_row(band.info(), {.x = x.row(row),
                                      .input_scales = band.input_scales,
                                      .depth = band.depth,
                                      .tile = memory_.data() + row * row_bytes_,
                                      .row = 0,
                                      .height = 1});
  });
}

void Matmul::run(const Kernels& kernels, Pass& pass, std::span<const MatmulItem> items,
                 int num_rows) {
  clear();
  for (const MatmulItem& item : items) divide(kernels, item, num_rows, pass.pool->size());
  fill_tiles(kernels, pass, nullptr);
  multiply(kernels, pass, items);
}

void Matmul::run_grouped(const Kernels& kernels, Pass& pass, std::span<const MatmulItem> items,
                         const PreparedRows* prepared) {
  if (items.empty()) return;
  clear();
  for (const MatmulItem& item : items) {
    divide(kernels, item, int(item.rows.size()), pass.pool->size());
  }
  fill_tiles(kernels, pass, prepared);
  multiply(kernels, pass, items);
}

void Matmul::clear() {
  tiles_.clear();
  divisions_.clear();
  num_tasks_ = 0;
}

int Matmul::find_tiles(const Kernels& kernels, const MatmulItem& item, int num_rows) {
  // There can be hundreds of groups, so a group looks only at the one before it.
  const int known = int(tiles_.size());
  for (int index = item.rows.empty() ? 0 : std::max(0, known - 1); index < known; ++index) {
    if (need_same_rows(*tiles_[index].item, item)) return index;
  }
  const bool paired = gains_by_pairing(kernels, item.band->info(), num_rows);
  const int height =
      paired ? kernels.paired_tile_height : tile_height(kernels, item.band->info(), num_rows);
  const Tiles last = known ? tiles_.back() : Tiles{};
  tiles_.push_back({.item = &item,
                    .offset = round_up(last.offset + last.num_rows * last.row_bytes, 64),
                    .row_bytes = row_bytes(*item.band),
                    .num_rows = num_rows,
                    .count = divide_up(num_rows, height),
                    .height = height,
                    .first_tile = last.first_tile + last.count,
                    .paired = paired});
  return known;
}

void Matmul::divide(const Kernels& kernels, const MatmulItem& item, int num_rows, int num_workers) {
  const int index = find_tiles(kernels, item, num_rows);
  const Tiles& tiles = tiles_[index];
  // The integer kernels block over depth, and keep their rows in cache by themselves.
  const int cached_rows = item.band->info().rows == RowType::kFloats
                              ? std::max(kMinBlockRows, int(kRowBlockBytes / tiles.row_bytes))
                              : kMaxBlockRows;
  const int num_blocks = std::max(divide_up(num_rows, cached_rows),
                                  divide_up(tiles.count, kMaxBlockRows / tiles.height));
  const int block_tiles = divide_up(tiles.count, num_blocks);
  const int block_rows = block_tiles * tiles.height;
  const int tasks =
      count_tasks(kernels, *item.band, num_rows, block_rows, block_tiles, num_workers);
  divisions_.push_back({index, block_rows, tasks, num_tasks_});
  num_tasks_ += divide_up(num_rows, block_rows) * tasks;
}

void Matmul::fill_tiles(const Kernels& kernels, Pass& pass, const PreparedRows* prepared) {
  ThreadPool& pool = *pass.pool;
  const Tiles& last = tiles_.back();
  // A row's deferred work joins its preparation, if each row is prepared just once.
  if (tiles_.size() > 1 || last.num_rows != pass.num_rows() || !last.item->rows.empty()) {
    pass.finish_deferred();
  }
  const size_t overrun =
      kernels.byte_tile_height * sizeof(ByteGroup<kGroupSize>);  // Of a short tile.
  memory_.reserve(last.offset + last.num_rows * last.row_bytes + overrun);
  const int num_tiles = last.first_tile + last.count;
  // With fewer tiles than workers, several workers fill each.
  const int parts = std::min(divide_up(pool.size(), num_tiles), last.height);
  const auto fill = [&](int task, int worker) {
    const int index = task / parts, part = task % parts;
    const Tiles& tiles = std::ranges::upper_bound(tiles_, index, {}, &Tiles::first_tile)[-1];
    const MatmulItem& item = *tiles.item;
    const PackedBand& band = *item.band;
    const int first = (index - tiles.first_tile) * tiles.height;
    const int height = std::min(tiles.height, tiles.num_rows - first);
    uint8_t* tile = memory_.data() + tiles.offset + first * tiles.row_bytes;
    for (int row = height * part / parts; row < height * (part + 1) / parts; ++row) {
      const int source = item.rows.empty() ? first + row : item.rows[first + row];
      pass.run_deferred(source, worker);
      const RowTask place{.x = item.x.row(source),
                          .input_scales = band.input_scales,
                          .depth = band.depth,
                          .tile = tile,
                          .row = row,
                          .height = height};
      if (prepared) {
        copy_row(prepared->row(source), tiles.row_bytes, group_bytes(band.info()), tile, row,
                 height);
      } else {
        kernels.prepare_row(band.info(), place);
      }
      if (tiles.paired && kernels.mix_row) kernels.mix_row(band.format, place);
    }
  };
  int num_rows = 0;
  for (const Tiles& tiles : tiles_) num_rows += tiles.num_rows;
  if (num_rows >= kMinJobRows) {
    pool.run(num_tiles * parts, fill);
  } else {
    for (int task = 0; task < num_tiles * parts; ++task) fill(task, 0);
  }
  pass.deferred.clear();
}

void Matmul::multiply(const Kernels& kernels, Pass& pass, std::span<const MatmulItem> items) {
  pass.lap(&OpSeconds::first);
  pass.pool->read_ahead(pass.next_weights.data(), pass.next_weights.size());
  if (items.size() == 1 && divisions_[0].block_rows >= tiles_[0].num_rows &&
      gains_by_cutting_strips(items[0].band->num_strips, tiles_[0].count, pass.pool->size())) {
    return multiply_evenly(kernels, *pass.pool, items[0]);
  }
  pass.pool->run(num_tasks_, [&](int index, int) {
    const auto division =
        std::ranges::upper_bound(divisions_, index, {}, &Division::first_task) - 1;
    const MatmulItem& item = items[division - divisions_.begin()];
    const int own = index - division->first_task, per_block = division->tasks_per_block;
    const int first_row = own / per_block * division->block_rows;
    const int64_t task = own % per_block, strips = item.band->num_strips;
    multiply_part(kernels, item, tiles_[division->tiles], first_row,
                  first_row + division->block_rows, int(task * strips / per_block),
                  int((task + 1) * strips / per_block));
  });
}

// Each worker takes an equal run of tiles, counted strip by strip. Only neighbours share a strip.
void Matmul::multiply_evenly(const Kernels& kernels, ThreadPool& pool,
                             const MatmulItem& item) const {
  const Tiles& tiles = tiles_[0];
  const int total = item.band->num_strips * tiles.count, count = std::min(total, pool.size());
  pool.run(count, [&](int task, int) {
    const int end = (task + 1) * total / count;
    for (int at = task * total / count; at < end;) {
      const int strip = at / tiles.count, tile = at % tiles.count;
      const int num_tiles = std::min(tiles.count - tile, end - at);
      const int num_strips = tile ? 1 : std::max(1, (end - at) / tiles.count);
      multiply_part(kernels, item, tiles, tile * tiles.height, (tile + num_tiles) * tiles.height,
                    strip, strip + num_strips);
      at += num_strips * num_tiles;
    }
  });
}

void Matmul::multiply_part(const Kernels& kernels, const MatmulItem& item, const Tiles& tiles,
                           int first_row, int end_row, int first_strip, int end_strip) const {
  const PackedBand& band = *item.band;
  Epilogue epilogue = item.epilogue;
  if (epilogue.adapted) epilogue.adapted += first_row;
  (tiles.num_rows == 1 ? kernels.gemv : kernels.gemm)({
      .format = band.format,
      .strips = band.strip(first_strip),
      .strip_bytes = band.strip_bytes,
      .first_strip = first_strip,
      .num_strips = end_strip - first_strip,
      .depth = band.depth,
      .tiles = memory_.data() + tiles.offset + first_row * tiles.row_bytes,
      .row_bytes = tiles.row_bytes,
      .num_rows = std::min(end_row, tiles.num_rows) - first_row,
      .tile_height = tiles.height,
      .out = item.out.row(first_row),
      .out_stride = item.out.stride,
      .outputs = band.outputs,
      .epilogue = epilogue,
      .paired = tiles.paired,
      .hints = kHints,
  });
}

}  // namespace tokenmill

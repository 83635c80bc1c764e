#include "ops/screen.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "weights/adapter.h"
#include "weights/repack.h"

namespace tokenmill {
namespace {

constexpr float kUnbounded = std::numeric_limits<float>::infinity();

// Within these limits no sum overflows, and what underflows is less than kLeastError allows for.
constexpr float kShortestRow = 0x1p-20f, kLongestRow = 0x1p30f, kLongestColumn = 0x1p40f;
constexpr float kLeastFactor = 0x1p-20f, kLargestFactor = 0x1p20f;  // Of the scale and the cap.
constexpr float kLeastError = 0x1p-40f;
// The soft cap is computed within 1e-6 of its size, so it may fall that much where it should rise.
constexpr float kCapSlack = 1e-5f;

// With a larger top-k, too many strips get through a screen of this many bits.
int most_candidates(int bits) { return bits > 4 ? 128 : 1; }

constexpr int kSpareStrips = 7;  // The highest bounds need not hold the highest logits.
constexpr int kTaskStrips = 256;
constexpr int kLongestRest = 64;

// Each pass copies a share of the matrix that costs it about 2%, and a share of what has been
// copied that costs no more than the copy saves.
constexpr float kFirstGrowth = 1.f / 1536, kLaterGrowth = 1.f / 256;

// Each of the two matmuls, and each length, is within (depth + 16) * 2^-24 of its terms' total
// size. This is more than all of them together.
float rounding_share(int depth) { return float(depth + 16) * 0x1p-21f; }

float distance_between(const float* a, const float* b, int count) {
  float squares[kLanes] = {};
  for (int first = 0; first < count; first += kLanes) {
    for (int i = 0; i < kLanes; ++i) {
      const float difference = a[first + i] - (b ? b[first + i] : 0);
      squares[i] += difference * difference;
    }
  }
  return std::sqrt(std::accumulate(squares, squares + kLanes, 0.f));
}

template <class Group>
void widen_groups(const uint8_t* tile, int depth, float* out) {
  const auto* group = reinterpret_cast<const Group*>(tile);
  for (const float* end = out + depth; out < end; ++group) {
    for (const auto code : group->codes) *out++ = group->scale * code;
  }
}

// A block as a file stores it, whose weights are zero but for a one at `input`.
std::vector<uint8_t> unit_block(Format format, int input) {
  constexpr uint8_t kOneHighByte = 0x3c;  // Of a half.
  std::vector<uint8_t> block(stored_block_bytes(format));
  const Format plain = kFormats[int(format)].plain;
  require(plain == Format::kQ8_0 || plain == Format::kQ6K, "this format cannot have a screen");
  if (plain == Format::kQ8_0) {
    block[1] = kOneHighByte;
    block[2 + input] = 1;
  } else {
    // Low nibbles, then the high bits of codes that are 32 for zero, sub-scales and a scale.
    block[input / 128 * 64 + input % 64] = 1 << input % 128 / 64 * 4;
    std::fill_n(&block[128], 64, 0xaa);
    std::fill_n(&block[192], 16, 1);
    block.back() = kOneHighByte;
  }
  return block;
}

// The identity matrix of one block of an imported format.
PackedBand pack_identity(Format format, Arena& memory) {
  const FormatInfo& info = kFormats[int(format)];
  const int size = info.block_size;
  PackedBand band{format, 0, size, size, size / kStripWidth, size_t(info.block_bytes)};
  band.strips = memory.allocate(band.num_strips * band.strip_bytes);
  for (int row = 0; row < size; ++row) {
    repack_rows(format, unit_block(format, row).data(), 1, size, band.strip(row / kStripWidth),
                row % kStripWidth);
  }
  return band;
}

// Times one prepared row.
void multiply_strip(const Kernels& kernels, const PackedBand& band, int strip,
                    std::span<const uint8_t> tile, const Epilogue& epilogue, float* out) {
  kernels.gemv({.format = band.format,
                .strips = band.strip(strip),
                .strip_bytes = band.strip_bytes,
                .first_strip = strip,
                .num_strips = 1,
                .depth = band.depth,
                .tiles = tile.data(),
                .row_bytes = row_bytes(band),
                .num_rows = 1,
                .tile_height = 1,
                .out = out,
                .out_stride = 0,
                .outputs = band.outputs,
                .epilogue = epilogue});
}

}  // namespace

// Writes the row as the band takes it to `prepared`, and the values that it stands for to `out`.
void Screen::round_for(const PackedBand& band, const float* x, std::span<uint8_t> prepared,
                       float* out) const {
  uint8_t* tile = prepared.data();
  const FormatInfo& format = band.info();
  // Targets round for imported formats in ways of their own, which a product with ones reveals.
  for (int first = 0; format.rows == RowType::kBytes && first < band.depth;
       first += identity_.depth) {
    kernels_.prepare_row(format, {x + first, nullptr, identity_.depth, tile, 0, 1});
    for (int strip = 0; strip < identity_.num_strips; ++strip) {
      multiply_strip(kernels_, identity_, strip, prepared, {}, out + first);
    }
  }
  kernels_.prepare_row(format, {x, band.input_scales, band.depth, tile, 0, 1});
  if (format.rows == RowType::kBytes) return;
  if (format.rows == RowType::kFloats) return void(std::copy_n(x, band.depth, out));
  if (format.rows == RowType::kShorts) {
    return widen_groups<ShortGroup<kGroupSize>>(tile, band.depth, out);
  }
  // The rest are rotated, and rotating again undoes that.
  (format.group_size == 32 ? widen_groups<ByteGroup<32>>
                           : widen_groups<ByteGroup<64>>)(tile, band.depth, out);
  for (int distance = 1; distance < kGroupSize; distance *= 2) {
    for (int first = 0; first < band.depth; first += 2 * distance) {
      for (float* a = out + first; a < out + first + distance; ++a) {
        a[distance] = std::exchange(*a, *a + a[distance]) - a[distance];
      }
    }
  }
}

Screen::Screen(OpContext& context, const PackedMatrix& head, Format format, View x, View logits,
               Epilogue epilogue)
    : kernels_(context.kernels),
      matmul_(context.shared<Matmul>()),
      unwritten_bytes_(context.unwritten_bytes),
      head_(head),
      exact_(head.bands()[0]),
      rough_{format, 0, 0, exact_.depth, 0, 0},
      x_(x),
      logits_(logits),
      epilogue_(epilogue),
      num_strips_(divide_up(logits.width, kStripWidth)),
      input_scales_(exact_.depth, 1.f / kGroupSize),
      errors_(num_strips_ * kStripWidth),
      lengths_(errors_.size()),
      scratch_(context.num_workers),
      wanted_(num_strips_),
      computed_(num_strips_) {
  const auto is_plain = [](float scale) { return scale == 1.f / kGroupSize; };
  require(head.bands().size() == 1 && head.inputs() % kGroupSize == 0 &&
              std::ranges::all_of(head.input_scales(), is_plain) &&
              rough_.info().rows == RowType::kRotatedBytes,
          "the output matrix cannot have this screen");
  rough_.strip_bytes = size_t(rough_.depth) / kGroupSize * rough_.info().block_bytes;
  memory_ = Mapping(num_strips_ * rough_.strip_bytes);
  unwritten_bytes_ += num_strips_ * rough_.strip_bytes;
  rough_.strips = memory_.data();
  rough_.input_scales = input_scales_.data();
  if (exact_.info().rows == RowType::kBytes) identity_ = pack_identity(exact_.format, row_memory_);
  rounded_ = allocate_rows(row_memory_, kMaxRows + 1, x.width);  // The last is scratch.
  for (ScreenedRow& row : rows_) {
    row.tile.resize(exact_.depth * sizeof(float));
    row.tops.resize(round_up(num_strips_, kLanes));
  }
}

bool Screen::run(Pass& pass, Sampler& sampler) {
  if (!suits(pass)) return false;
  if (rest_ > 0) return --rest_, false;
  for (int row = 0; row < pass.num_rows(); ++row) {
    if (!round_row(row)) return false;
  }
  grow(*pass.pool);
  if (rough_.num_strips == 0) return false;
  multiply_roughly(pass);
  if (!find_tops(pass)) return false;

  std::ranges::fill(wanted_, 0);
  std::ranges::fill(computed_, 0);
  for (const PendingDraw& pending : pass.draws) want_likeliest(pending.row, *pending.draw);
  if (!compute_wanted(*pass.pool)) return false;

  // More tokens can only raise this edge, so a strip whose top is below it has no candidate.
  for (const auto& [row, chunk, draw, vector] : pass.draws) {
    const float edge = sampler.least_candidate(logits_.row(row), *chunk, *draw, pass.pool);
    for (int strip = 0; strip < rough_.num_strips; ++strip) {
      const float top = rows_[row].tops[strip];
      if (top >= edge && top > -kUnbounded) want(row, strip);
    }
  }
  if (!compute_wanted(*pass.pool)) return false;

  const size_t num_read = num_strips_ - std::ranges::count(computed_, 0);
  const bool paid =
      memory_.size() + num_read * exact_.strip_bytes < size_t(num_strips_) * exact_.strip_bytes;
  rest_ = last_rest_ = paid ? 0 : std::min(2 * last_rest_ + 1, kLongestRest);
  return true;
}

bool Screen::suits(const Pass& pass) const {
  const auto is_usual = [](float factor) {
    return factor >= kLeastFactor && factor <= kLargestFactor;
  };
  if (pass.logits || pass.num_rows() > kMaxRows || pass.draws.size() != pass.rows.size() ||
      !is_usual(epilogue_.scale) ||
      (epilogue_.activation == Activation::kSoftCap && !is_usual(epilogue_.soft_cap))) {
    return false;
  }
  int next = 0;
  return std::ranges::all_of(pass.draws, [&](const PendingDraw& pending) {
    const int count = Sampler::count_candidates(*pending.draw);
    const Adapter* adapter = pending.chunk->adapter.get();
    return pending.row == next++ && count > 0 && count <= most_candidates(rough_.info().bits) &&
           !(adapter && adapter->product(head_));
  });
}

// No answer depends on the copy, so it is made as draws come to need it, and not at launch.
void Screen::grow(ThreadPool& pool) {
  const int first = rough_.num_strips;
  if (first == num_strips_) return;
  // Q6_K's passes are short, and it unpacks slowly.
  const float pace = exact_.info().bits < 8 ? 0.5f : 1;
  strips_due_ += std::max(1.f, pace * (num_strips_ * kFirstGrowth + first * kLaterGrowth));
  const int count = std::min(int(strips_due_) / pool.size() * pool.size(), num_strips_ - first);
  strips_due_ -= count;
  pool.run(count, [&](int index, int worker) { copy_strip(first + index, scratch_[worker]); });
  unwritten_bytes_ -= count * rough_.strip_bytes;
  rough_.num_strips += count;
  rough_.outputs = rough_.num_strips * kStripWidth;
  if (rough_.num_strips == num_strips_) scratch_.clear();
}

void Screen::copy_strip(int strip, std::vector<float>& scratch) {
  const int depth = exact_.depth;
  scratch.resize((2 * kStripWidth + 1) * size_t(depth));
  float *columns = scratch.data(), *floats = columns + kStripWidth * depth;
  float* other = floats + kStripWidth * depth;
  for (int column = 0; column < kStripWidth; ++column) {
    float* exact = columns + column * depth;
    kernels_.read_column(exact_.format, exact_.strip(strip), column, depth, exact_.input_scales,
                         exact);
    for (int k = 0; k < depth; ++k) floats[k * kStripWidth + column] = exact[k];
  }
  std::fill_n(other, depth, 1.f);
  kernels_.convert_strip(Format::kF32, reinterpret_cast<const uint8_t*>(floats), rough_.format,
                         rough_.strip(strip), depth, other);
  for (int column = 0; column < kStripWidth; ++column) {
    const float* exact = columns + column * depth;
    kernels_.read_column(rough_.format, rough_.strip(strip), column, depth, rough_.input_scales,
                         other);
    const float error = distance_between(exact, other, depth) + kLeastError;
    const float length = distance_between(exact, nullptr, depth) + error;  // Neither is longer.
    errors_[strip * kStripWidth + column] = error;
    lengths_[strip * kStripWidth + column] = length <= kLongestColumn ? length : kUnbounded;
  }
}

// The screen is given the row as the matrix will round it, so that only its own rounding counts.
bool Screen::round_row(int row) {
  ScreenedRow& own = rows_[row];
  float *rounded = rounded_.row(row), *rough = rounded_.row(kMaxRows);
  round_for(exact_, x_.row(row), own.tile, rounded);
  std::vector<uint8_t> tile(own.tile.size());
  round_for(rough_, rounded, tile, rough);
  own.length = distance_between(rounded, nullptr, exact_.depth);
  const float moved = distance_between(rounded, rough, exact_.depth);
  own.slack = moved + rounding_share(exact_.depth) * (own.length + moved);
  return own.length >= kShortestRow && own.length <= kLongestRow && own.slack <= own.length;
}

// What has not been copied yet gets its exact logits.
void Screen::multiply_roughly(Pass& pass) {
  PackedBand rest = exact_;
  rest.strips = exact_.strip(rough_.num_strips);
  rest.num_strips = num_strips_ - rough_.num_strips;
  rest.outputs = rest.num_strips * kStripWidth;
  const View behind{logits_.data + rough_.outputs, logits_.stride, rest.outputs};
  const MatmulItem items[] = {{&rough_, rounded_, logits_, {}}, {&rest, x_, behind, epilogue_}};
  matmul_.run(kernels_, pass, {items, rest.num_strips ? 2u : 1u}, pass.num_rows());
}

// It leaves minus infinity in place of the rough sums. Returns whether the exact ones are finite.
bool Screen::find_tops(const Pass& pass) {
  const int each = divide_up(rough_.num_strips, kTaskStrips);
  pass.pool->run(pass.num_rows() * each, [&](int task, int) {
    const int row = task / each, first = task % each * kTaskStrips;
    const int count = std::min(kTaskStrips, rough_.num_strips - first);
    float sums[kTaskStrips] = {}, *tops = &rows_[row].tops[first];
    for (int i = 0; i < count; ++i) sums[i] = top_of(row, first + i, *pass.draws[row].draw);
    kernels_.elementwise(epilogue_, sums, count, tops);
    for (int i = 0; i < count; ++i) {
      tops[i] = std::isinf(sums[i]) ? sums[i] : tops[i] + kCapSlack * epilogue_.soft_cap;
    }
    std::fill_n(logits_.row(row) + first * kStripWidth, count * kStripWidth, -kUnbounded);
  });
  for (int row = 0; row < pass.num_rows(); ++row) {
    float* logits = logits_.row(row);
    std::fill(logits + logits_.width, logits + round_up(logits_.width, kRunSize), -kUnbounded);
    for (int strip = rough_.num_strips; strip < num_strips_; ++strip) {
      if (!is_finite(row, strip)) return false;
    }
  }
  return true;
}

// Before the epilogue. It is infinite if a sum might not be finite, whatever the mask says.
float Screen::top_of(int row, int strip, const Draw& draw) const {
  const int first = strip * kStripWidth;
  const float *sums = logits_.row(row) + first, *errors = &errors_[first],
              *lengths = &lengths_[first];
  const float length = rows_[row].length, slack = rows_[row].slack;
  float highs[kStripWidth], top = -kUnbounded;
  int num_wild = 0;
  for (int i = 0; i < kStripWidth; ++i) {
    highs[i] = sums[i] + (errors[i] * length + lengths[i] * slack);
    num_wild += lengths[i] == kUnbounded;
  }
  if (num_wild) return kUnbounded;
  for (int i = 0; i < std::min(kStripWidth, logits_.width - first); ++i) {
    const bool is_allowed = !draw.mask || (*draw.mask)[(first + i) / 8] >> i % 8 & 1;
    top = std::max(top, is_allowed ? highs[i] : -kUnbounded);
  }
  return top;
}

// Those with the highest tops, and those that no top covers.
void Screen::want_likeliest(int row, const Draw& draw) {
  const std::vector<float>& tops = rows_[row].tops;
  order_.resize(rough_.num_strips);
  std::iota(order_.begin(), order_.end(), 0);
  const int count = std::min(Sampler::count_candidates(draw) + kSpareStrips, rough_.num_strips);
  std::ranges::partial_sort(order_, order_.begin() + count,
                            [&](int a, int b) { return tops[a] > tops[b]; });
  for (int index = 0; index < rough_.num_strips; ++index) {
    if (index < count || tops[order_[index]] == kUnbounded) want(row, order_[index]);
  }
  for (const auto& [token, bias] : draw.sampling->logit_bias) {
    if (bias > 0 && token < rough_.outputs) want(row, token / kStripWidth);
  }
}

void Screen::want(int row, int strip) { wanted_[strip] |= 1 << row; }

// Returns whether their logits are finite.
bool Screen::compute_wanted(ThreadPool& pool) {
  queue_.clear();
  for (int strip = 0; strip < rough_.num_strips; ++strip) {
    if (wanted_[strip] != computed_[strip]) queue_.push_back(strip);
  }
  std::atomic<bool> all_finite = true;
  pool.run(int(queue_.size()), [&](int index, int) {
    const int strip = queue_[index];
    for (int row = 0; row < kMaxRows; ++row) {
      if (!((wanted_[strip] ^ computed_[strip]) >> row & 1)) continue;
      float* logits = logits_.row(row);
      multiply_strip(kernels_, exact_, strip, rows_[row].tile, epilogue_, logits);
      if (!is_finite(row, strip)) all_finite = false;
      if (strip + 1 == num_strips_) {  // The matrix may have rows that no token has.
        std::fill(logits + logits_.width, logits + num_strips_ * kStripWidth, -kUnbounded);
      }
    }
  });
  computed_ = wanted_;
  return all_finite;
}

bool Screen::is_finite(int row, int strip) const {
  const float* logits = logits_.row(row);
  return std::all_of(logits + strip * kStripWidth,
                     logits + std::min((strip + 1) * kStripWidth, logits_.width),
                     [](float logit) { return std::isfinite(logit); });
}

}  // namespace tokenmill

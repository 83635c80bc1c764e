#include "weights.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

#include "check.h"
#include "source_file.h"

namespace tokenmill {
namespace {

// Turns 32 rows of units into [units][32].
template <size_t kBytes>
void interleave(const uint8_t* rows, size_t stride, size_t row_bytes, uint8_t* strip) {
  for (size_t at = 0; at < row_bytes; at += kBytes, strip += kStripWidth * kBytes) {
    for (int column = 0; column < kStripWidth; ++column) {
      std::memcpy(strip + column * kBytes, rows + column * stride + at, kBytes);
    }
  }
}

// Only for the rare matrix whose parts are stored in different types. The values are finite.
void widen(Format format, const uint8_t* stored, int count, uint8_t* out) {
  for (int k = 0; k < count; ++k) {
    uint16_t bits;
    std::memcpy(&bits, stored + 2 * k, 2);
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float half = std::ldexp(float(exponent ? 1024 + fraction : 2 * fraction), exponent - 25);
    const float value = format == Format::kBf16 ? std::bit_cast<float>(uint32_t(bits) << 16)
                                                : (bits >> 15 ? -half : half);
    std::memcpy(out + 4 * k, &value, 4);
  }
}

}  // namespace

size_t strip_bytes(Format format, int depth) {
  if (format == Format::kInt16) return size_t(depth) / kGroupSize * kInt16GroupBytes;
  if (format == Format::kInt8) return size_t(depth) / kGroupSize * kInt8GroupBytes;
  if (format == Format::kInt4) return size_t(depth) / kGroupSize * kInt4GroupBytes;
  return size_t(depth) * kStripWidth * (format == Format::kF32 ? 4 : 2);
}

Weights::Layout::Layout(const WeightSpec& spec) : format(spec.format), gated(spec.gated) {
  require(!spec.parts.empty(), "a matrix needs at least one part");
  inputs = spec.parts[0].inputs;
  for (const Source& part : spec.parts) {
    require(part.inputs == inputs && inputs > 0 && inputs <= kMaxWidth,
            "the parts of a matrix need the same, sensible number of inputs");
    require(part.outputs > 0 && part.outputs <= kMaxWidth - outputs,
            "a matrix is empty or too wide");
    require(part.offset >= 0 && part.offset < int64_t{1} << 60 && part.format < Format::kInt16,
            "a matrix has a bad offset or type");
    outputs += part.outputs;
  }
  if (gated) {
    require(spec.parts.size() == 2 && 2 * spec.parts[0].outputs == outputs,
            "a gated matrix needs two parts of one shape");
    outputs /= 2;
  }
  require(spec.int8_from >= 0, "int8_from is negative");
  depth = round_up(inputs, kGroupSize);
  const int outputs_per_strip = gated ? kLanes : kStripWidth;
  num_strips = divide_up(outputs, outputs_per_strip);
  const bool mixed = format == Format::kInt4 && spec.int8_from < outputs;
  first_int8_strip = mixed ? spec.int8_from / outputs_per_strip : num_strips;
}

size_t Weights::Layout::offset_of(int strip) const {
  const int plain = std::min(strip, first_int8_strip);
  return plain * strip_bytes(format, depth) + (strip - plain) * strip_bytes(Format::kInt8, depth);
}

int Weights::Layout::row_of(int column) const {
  if (!gated) return column < outputs ? column : -1;
  const int output = column / kStripWidth * kLanes + column % kLanes;
  return output < outputs ? output + column / kLanes % 2 * outputs : -1;
}

// Assembles strips in a float format that holds every part exactly.
class Weights::Reader {
 public:
  Reader(const WeightSpec& spec, const Layout& layout, int num_workers)
      : layout_(layout), format_(spec.parts[0].format), scratch_(num_workers) {
    for (const Source& part : spec.parts) {
      files_.emplace_back(part);
      if (part.format != format_) format_ = Format::kF32;
    }
  }

  Format format() const { return format_; }

  // Into `out`, or else into the worker's own memory.
  const uint8_t* read(int strip, int worker, uint8_t* out = nullptr) {
    Scratch& scratch = scratch_[worker];
    const size_t bytes = strip_bytes(format_, layout_.depth), row_bytes = bytes / kStripWidth;
    // One more line a row, or the 32 rows would compete for one cache set.
    const size_t stride = row_bytes + 64;
    scratch.rows.resize(kStripWidth * stride);
    for (int column = 0; column < kStripWidth;) {
      column +=
          read_run(strip * kStripWidth + column, scratch, &scratch.rows[column * stride], stride);
    }
    if (!out) {
      scratch.strip.resize(bytes);
      out = scratch.strip.data();
    }
    (format_ == Format::kF16 ? interleave<2> : interleave<4>)(scratch.rows.data(), stride,
                                                              row_bytes, out);
    return out;
  }

 private:
  struct Scratch {
    std::vector<uint8_t> stored, rows, strip;
  };

  // Reads the columns from `column` on that one part holds within one panel. Returns their count.
  int read_run(int column, Scratch& scratch, uint8_t* out, size_t stride) const {
    int row = layout_.row_of(column);
    if (row < 0) {
      std::memset(out, 0, stride);
      return 1;
    }
    const SourceFile* file = files_.data();
    for (; row >= file->source().outputs; ++file) row -= file->source().outputs;
    const int count = std::min(kLanes - column % kLanes, file->source().outputs - row);
    scratch.stored.resize(count * file->row_bytes());
    file->read_rows(row, count, scratch.stored.data());
    for (int i = 0; i < count; ++i) {
      const uint8_t* stored = &scratch.stored[i * file->row_bytes()];
      if (file->source().format == format_) {
        std::memcpy(out + i * stride, stored, file->row_bytes());
      } else {
        widen(file->source().format, stored, layout_.inputs, out + i * stride);
      }
    }
    return count;
  }

  const Layout& layout_;
  Format format_;
  std::vector<SourceFile> files_;
  std::vector<Scratch> scratch_;
};

Weights::Weights(const WeightSpec& spec, const Kernels& kernels, Pool& pool, Arena& arena)
    : layout_(spec), data_(arena.allocate(layout_.offset_of(layout_.num_strips))) {
  Reader reader(spec, layout_, pool.size());
  std::vector<float> balance;
  if (quantized()) {
    // The activations take the inverse of the balance, and the 1/64 that two rotations need.
    for (const float size :
         spec.balanced ? input_sizes(reader, kernels, pool) : std::vector<float>(depth(), 1)) {
      balance.push_back(1 / size);
      input_scales_.push_back(size / kGroupSize);
    }
    std::fill(input_scales_.begin() + inputs(), input_scales_.end(), 0);
  }
  pool.run(num_strips(), [&](int strip, int worker) {
    uint8_t* out = data_ + layout_.offset_of(strip);
    if (reader.format() == layout_.format) {
      reader.read(strip, worker, out);
    } else {
      kernels.convert_strip(reader.format(), reader.read(strip, worker), format_of(strip), out,
                            depth(), balance.data());
    }
  });
}

// How large each input's weights are, against the average.
std::vector<float> Weights::input_sizes(Reader& reader, const Kernels& kernels, Pool& pool) {
  std::vector<std::vector<uint64_t>> shares(pool.size(), std::vector<uint64_t>(depth()));
  pool.run(num_strips(), [&](int strip, int worker) {
    kernels.measure_inputs(reader.format(), reader.read(strip, worker), depth(),
                           shares[worker].data());
  });
  std::vector<uint64_t> energies(depth());
  for (const std::vector<uint64_t>& share : shares) {
    std::transform(share.begin(), share.end(), energies.begin(), energies.begin(), std::plus());
  }
  const double mean =
      double(std::accumulate(energies.begin(), energies.end(), uint64_t{1})) / inputs();
  std::vector<float> sizes;
  // The floor keeps an unused input from being blown up to full size.
  for (const uint64_t energy : energies)
    sizes.push_back(float(std::sqrt(double(energy) / mean + 0.01)));
  return sizes;
}

size_t Weights::bytes_needed(const WeightSpec& spec) {
  const Layout layout(spec);
  return layout.offset_of(layout.num_strips);
}

int Weights::end_of_run(int strip) const {
  return strip < layout_.first_int8_strip ? layout_.first_int8_strip : num_strips();
}

std::vector<float> Weights::arrange(const std::vector<float>& values) const {
  require(values.size() == size_t(outputs()) * (gated() ? 2 : 1), "a bias does not fit its matrix");
  std::vector<float> arranged(num_strips() * kStripWidth);
  for (int column = 0; column < int(arranged.size()); ++column) {
    if (const int row = layout_.row_of(column); row >= 0) arranged[column] = values[row];
  }
  return arranged;
}

}  // namespace tokenmill

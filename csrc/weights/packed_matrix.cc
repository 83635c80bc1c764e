#include "weights/packed_matrix.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

#include "runtime/check.h"
#include "weights/repack.h"

namespace tokenmill {
namespace {

size_t strip_bytes(Format format, int depth) {
  const FormatInfo& info = kFormats[int(format)];
  return size_t(depth) / info.block_size * info.block_bytes;
}

// Checks the packing, and gives its bands, still without memory.
std::vector<PackedBand> lay_out(const Packing& packing) {
  const int experts = packing.num_experts;
  require(experts > 0 && !packing.parts.empty() && packing.parts.size() % experts == 0,
          "a matrix needs at least one part, and as many for each expert");
  require(experts == 1 || packing.bands.size() == 1, "experts need one format");
  const int inputs = packing.parts[0].inputs;
  int outputs = 0;
  for (size_t index = 0; index < packing.parts.size(); ++index) {
    const StoredMatrix& part = packing.parts[index];
    require(part.inputs == inputs && inputs > 0 && inputs <= kMaxWidth,
            "the parts of a matrix need the same, sensible number of inputs");
    if (index % experts) {
      require(part.outputs == packing.parts[index - 1].outputs, "experts need one shape");
      continue;
    }
    require(part.outputs > 0 && part.outputs <= kMaxWidth - outputs,
            "a matrix is empty or too wide");
    outputs += part.outputs;
  }
  if (packing.gated) {
    const int first = packing.parts[0].outputs;
    require(
        (first == outputs ? outputs % 2 == 0 : 2 * first == outputs) && packing.bands.size() == 1,
        "a gated matrix needs two parts of one shape and format, or one that holds both");
    outputs /= 2;
  }
  require(!packing.bands.empty() && packing.bands[0].first == 0, "the first band must start at 0");
  std::vector<PackedBand> bands;
  for (auto band = packing.bands.begin(); band != packing.bands.end(); ++band) {
    const auto [first, format] = *band;
    const int end = band + 1 == packing.bands.end() ? outputs : band[1].first;
    require(first < end && first % kLanes == 0, "a band must start at a whole vector of 16");
    const int depth = round_up(inputs, kFormats[int(format)].block_size);
    bands.push_back({format, first, end - first, depth,
                     divide_up(end - first, packing.gated ? kLanes : kStripWidth),
                     strip_bytes(format, depth)});
  }
  for (int expert = 1; expert < experts; ++expert) bands.emplace_back(bands[0]).expert = expert;
  return bands;
}

// The row of the stacked parts that a column of a band's strips holds, or -1 for padding.
int row_of(const PackedBand& band, bool gated, int column) {
  if (!gated) return column < band.outputs ? band.first_output + column : -1;
  const int output = column / kStripWidth * kLanes + column % kLanes;
  return output < band.outputs ? output + column / kLanes % 2 * band.outputs : -1;
}

// Turns 32 rows of elements into [elements][32].
template <size_t kBytes>
void interleave(const uint8_t* rows, size_t stride, size_t row_bytes, uint8_t* strip) {
  for (size_t at = 0; at < row_bytes; at += kBytes, strip += kStripWidth * kBytes) {
    for (int column = 0; column < kStripWidth; ++column) {
      std::memcpy(strip + column * kBytes, rows + column * stride + at, kBytes);
    }
  }
}

// Only for the rare matrix whose parts are stored in different types.
void widen(Format format, const uint8_t* stored, int count, uint8_t* out) {
  for (int k = 0; k < count; ++k) {
    uint16_t bits;
    std::memcpy(&bits, stored + 2 * k, 2);
    const float value =
        format == Format::kBf16 ? std::bit_cast<float>(uint32_t(bits) << 16) : half_to_float(bits);
    std::memcpy(out + 4 * k, &value, 4);
  }
}

// A scale times a code is exact in fp32. False if a scale is NaN or infinite.
bool widen_q8_0(const uint8_t* stored, int count, uint8_t* out) {
  for (int first = 0; first < count; first += 32, stored += 2 + 32) {
    const float scale = half_to_float(stored[0] | stored[1] << 8);
    if (std::isnan(scale)) return false;
    float values[32];
    for (int k = 0; k < 32; ++k) values[k] = scale * int8_t(stored[2 + k]);
    std::memcpy(out + 4 * first, values, sizeof(values));
  }
  return true;
}

// Tells weights apart, at the speed of memory; it is no defence against a forger. Each mix is
// invertible, so a change to one word always shows. `bytes` is a multiple of 64.
uint64_t hash_bytes(const uint8_t* data, size_t bytes, uint64_t seed) {
  const auto mix = [](uint64_t state, uint64_t word) {
    return std::rotl((state ^ word) * 0x9e3779b97f4a7c15, 29);
  };
  uint64_t chains[8] = {};
  for (size_t at = 0; at < bytes; at += sizeof(chains)) {
    for (int i = 0; i < 8; ++i) {
      uint64_t word;
      std::memcpy(&word, data + at + 8 * i, 8);
      chains[i] = mix(chains[i], word);
      asm("" : "+r"(chains[i]));  // SSE2 has no such multiply, and GCC's stand-in for it is slow.
    }
  }
  for (const uint64_t chain : chains) seed = mix(mix(seed, chain), bytes);
  return seed;
}

// Assembles the strips of a matrix from the rows of its parts.
class StripReader {
 public:
  StripReader(const Packing& packing, ThreadPool& pool)
      : packing_(packing), gated_(packing.gated), pool_(pool), scratch_(pool.size()) {
    const bool is_quantized = kFormats[int(packing.bands[0].second)].rows == RowType::kRotatedBytes;
    for (const StoredMatrix& part : packing.parts) {
      Format format = format_read_from(part.dtype);
      if (format == Format::kQ8_0 && is_quantized) format = Format::kF32;
      if (kFormats[int(format)].rows != RowType::kFloats) continue;
      float_format_ = float_format_.value_or(format) == format ? format : Format::kF32;
    }
  }

  // Calls use(band, strip, worker) on the pool. Only `use` may read strips.
  template <class Use>
  void for_each_strip(std::span<const PackedBand> bands, const Use& use) {
    // A job takes several small experts. Each holds files open, and may be wholly in memory.
    constexpr size_t kJobExperts = 32, kJobWeights = 32 << 20;
    const size_t weights = size_t(bands[0].num_strips) * kStripWidth * bands[0].depth;
    const size_t most =
        packing_.num_experts > 1 ? std::clamp<size_t>(kJobWeights / weights, 1, kJobExperts) : 1;
    for (size_t first = 0; first < bands.size(); first += most) {
      const int count = int(std::min(most, bands.size() - first)), strips = bands[first].num_strips;
      open(bands[first].expert, count);
      pool_.run(count * strips, [&](int task, int worker) {
        use(bands[first + task / strips], task % strips, worker);
      });
    }
  }

  // A format that holds every part of a float type exactly.
  Format float_format() const { return float_format_.value_or(Format::kF32); }

  // The strip in `float_format`: in `out`, or else in the worker's own memory.
  const uint8_t* read_floats(const PackedBand& band, int strip, int worker,
                             uint8_t* out = nullptr) {
    Scratch& scratch = scratch_[worker];
    const Format format = float_format();
    const size_t bytes = strip_bytes(format, band.depth), row_bytes = bytes / kStripWidth;
    // One more line a row, or the 32 rows would compete for one cache set.
    const size_t stride = row_bytes + 64;
    scratch.rows.resize(kStripWidth * stride);
    for (int column = 0; column < kStripWidth; ++column) {
      if (row_of(band, gated_, strip * kStripWidth + column) < 0) {
        std::memset(&scratch.rows[column * stride], 0, stride);
      }
    }
    for_each_run(band, strip, worker, [&](auto& part, const uint8_t* rows, int column, int count) {
      const bool is_q8_0 = part.format() == Format::kQ8_0 && format == Format::kF32;
      require(is_q8_0 || kFormats[int(part.format())].rows == RowType::kFloats,
              "a matrix of that quantised type cannot change its format");
      for (int i = 0; i < count; ++i, rows += part.row_bytes()) {
        uint8_t* to = &scratch.rows[(column + i) * stride];
        if (part.format() == format) {
          std::memcpy(to, rows, part.row_bytes());
        } else if (is_q8_0) {
          if (!widen_q8_0(rows, part.matrix().inputs, to)) part.fail_as_damaged();
        } else {
          widen(part.format(), rows, part.matrix().inputs, to);
        }
      }
    });
    if (!out) {
      scratch.strip.resize(bytes);
      out = scratch.strip.data();
    }
    (format == Format::kF16 ? interleave<2> : interleave<4>)(scratch.rows.data(), stride, row_bytes,
                                                             out);
    return out;
  }

  // Columns of padding keep the arena's zeros, so their scales are zero.
  void repack(const PackedBand& band, int strip, int worker) {
    for_each_run(band, strip, worker, [&](auto& part, const uint8_t* rows, int column, int count) {
      require(part.format() == band.info().plain, "an imported format needs a matrix of its type");
      if (!repack_rows(band.format, rows, count, band.depth, band.strip(strip), column,
                       part.factor())) {
        part.fail_as_damaged();
      }
    });
  }

 private:
  struct Scratch {
    std::vector<uint8_t> stored, rows, strip;
  };

  size_t parts_per_expert() const { return packing_.parts.size() / packing_.num_experts; }

  void open(int first_expert, int count) {
    if (first_expert == first_expert_) return;
    first_expert_ = first_expert;
    parts_.clear();
    for (int expert = first_expert; expert < first_expert + count; ++expert) {
      for (size_t part = 0; part < parts_per_expert(); ++part) {
        parts_.emplace_back(packing_.parts[part * packing_.num_experts + expert]);
      }
    }
  }

  // Calls use(part, rows, first column, count) for the columns that one part has in one panel.
  template <class Use>
  void for_each_run(const PackedBand& band, int strip, int worker, const Use& use) {
    for (int column = 0, count; column < kStripWidth; column += count) {
      int row = row_of(band, gated_, strip * kStripWidth + column);
      count = 1;
      if (row < 0) continue;
      const int left = band.outputs - (row - band.first_output) % band.outputs;
      const MatrixReader* part = &parts_[(band.expert - first_expert_) * parts_per_expert()];
      for (; row >= part->matrix().outputs; ++part) row -= part->matrix().outputs;
      count = std::min({kLanes - column % kLanes, part->matrix().outputs - row, left});
      use(*part, part->read_rows(row, count, scratch_[worker].stored), column, count);
    }
  }

  const Packing& packing_;
  bool gated_;
  ThreadPool& pool_;
  std::optional<Format> float_format_;
  int first_expert_ = -1;
  std::vector<MatrixReader> parts_;  // Of the experts that are open, expert by expert.
  std::vector<Scratch> scratch_;
};

bool is_rotated(const PackedBand& band) { return band.info().rows == RowType::kRotatedBytes; }

// From one expert's input scales to the next one's.
size_t input_scale_stride(const Packing& packing) {
  const bool is_separate = packing.balanced && packing.separate_inputs;
  return is_separate ? round_up(packing.parts[0].inputs, kGroupSize) : 0;
}

uint64_t hash_strip(const PackedBand& band, int strip) {
  return hash_bytes(band.strip(strip), band.strip_bytes, int(band.format));
}

// How large each input's weights are, against the average. Each expert has its own run of inputs,
// `stride` behind the one before, which is 0 if they share them.
std::vector<float> input_sizes(const std::vector<PackedBand>& bands, int inputs, size_t stride,
                               StripReader& reader, const Kernels& kernels, int num_workers) {
  const int depth = round_up(inputs, kGroupSize);
  std::vector<uint64_t> energies(bands.back().expert * stride + depth);
  std::vector<std::vector<uint64_t>> shares(num_workers, energies);
  reader.for_each_strip(bands, [&](const PackedBand& band, int strip, int worker) {
    if (!is_rotated(band)) return;
    kernels.measure_inputs(reader.float_format(), reader.read_floats(band, strip, worker), depth,
                           &shares[worker][band.expert * stride]);
  });
  for (const std::vector<uint64_t>& share : shares) {
    std::transform(share.begin(), share.end(), energies.begin(), energies.begin(), std::plus());
  }
  std::vector<float> sizes;
  for (auto run = energies.begin(); run != energies.end(); run += depth) {
    const double mean = double(std::accumulate(run, run + depth, uint64_t{1})) / inputs;
    // The floor keeps an unused input from being blown up to full size.
    for (int k = 0; k < depth; ++k) sizes.push_back(float(std::sqrt(double(run[k]) / mean + 0.01)));
  }
  return sizes;
}

}  // namespace

size_t PackedMatrix::bytes_needed(const Packing& packing) {
  size_t bytes = 0;
  for (const PackedBand& band : lay_out(packing)) bytes += band.num_strips * band.strip_bytes;
  return bytes;
}

size_t PackedMatrix::num_input_scales(const Packing& packing) {
  if (std::ranges::none_of(lay_out(packing), is_rotated)) return 0;
  return (packing.num_experts - 1) * input_scale_stride(packing) +
         round_up(packing.parts[0].inputs, kGroupSize);
}

PackedMatrix::PackedMatrix(const Packing& packing, const Kernels& kernels, ThreadPool& pool,
                           uint8_t* memory)
    : bands_(lay_out(packing)), inputs_(packing.parts[0].inputs), gated_(packing.gated) {
  StripReader reader(packing, pool);
  const int depth = round_up(inputs_, kGroupSize);
  const size_t stride = input_scale_stride(packing);
  std::vector<float> balance;
  if (std::ranges::any_of(bands_, is_rotated)) {
    // The activations take the inverse of the balance, and the 1/64 that two rotations need.
    for (const float size : packing.balanced
                                ? input_sizes(bands_, inputs_, stride, reader, kernels, pool.size())
                                : std::vector<float>(depth, 1)) {
      const bool is_padding = int(balance.size() % depth) >= inputs_;
      balance.push_back(1 / size);
      input_scales_.push_back(is_padding ? 0 : size / kGroupSize);
    }
  }

  StripHashes hashes = place_bands(packing, memory);
  reader.for_each_strip(bands_, [&](const PackedBand& band, int strip, int worker) {
    if (band.info().rows == RowType::kBytes) {
      reader.repack(band, strip, worker);
    } else if (band.format == reader.float_format()) {
      reader.read_floats(band, strip, worker, band.strip(strip));
    } else {
      kernels.convert_strip(reader.float_format(), reader.read_floats(band, strip, worker),
                            band.format, band.strip(strip), band.depth,
                            is_rotated(band) ? &balance[band.expert * stride] : nullptr);
    }
    hashes[&band - bands_.data()][strip] = hash_strip(band, strip);
  });
  set_digest(hashes);
}

PackedMatrix::PackedMatrix(const Packing& packing, ThreadPool& pool, uint8_t* packed)
    : bands_(lay_out(packing)), inputs_(packing.parts[0].inputs), gated_(packing.gated) {
  const auto* scales = reinterpret_cast<const float*>(packed + bytes_needed(packing));
  input_scales_.assign(scales, scales + num_input_scales(packing));
  StripHashes hashes = place_bands(packing, packed);
  for (const PackedBand& band : bands_) {
    pool.run(band.num_strips, [&](int strip, int) {
      hashes[&band - bands_.data()][strip] = hash_strip(band, strip);
    });
  }
  set_digest(hashes);
}

// Gives room for the hashes.
PackedMatrix::StripHashes PackedMatrix::place_bands(const Packing& packing, uint8_t* memory) {
  bytes_ = {memory, bytes_needed(packing)};
  StripHashes hashes;
  for (PackedBand& band : bands_) {
    band.strips = std::exchange(memory, memory + band.num_strips * band.strip_bytes);
    band.input_scales =
        is_rotated(band) ? &input_scales_[band.expert * input_scale_stride(packing)] : nullptr;
    hashes.emplace_back(round_up(band.num_strips, 8));
  }
  return hashes;
}

void PackedMatrix::set_digest(const StripHashes& hashes) {
  if (!input_scales_.empty()) {
    digest_ = hash_bytes(reinterpret_cast<const uint8_t*>(input_scales_.data()),
                         input_scales_.size() * sizeof(float), 0);
  }
  for (const std::vector<uint64_t>& each : hashes) {
    digest_ = hash_bytes(reinterpret_cast<const uint8_t*>(each.data()), each.size() * 8, digest_);
  }
}

void PackedMatrix::read_row(const Kernels& kernels, int output, float* out) const {
  const PackedBand& band =
      std::ranges::upper_bound(bands_, output, {}, &PackedBand::first_output)[-1];
  const int column = output - band.first_output;
  kernels.read_column(band.format, band.strip(column / kStripWidth), column % kStripWidth,
                      band.depth, band.input_scales, out);
}

std::vector<float> PackedMatrix::arrange(const std::vector<float>& values) const {
  const size_t rows = size_t(outputs()) * (gated_ ? 2 : 1);
  require(values.size() == rows * num_experts(), "a bias does not fit its matrix");
  std::vector<float> arranged;
  const std::vector<int> order = rows_by_column();
  for (size_t first = 0; first < values.size(); first += rows) {
    for (const int row : order) arranged.push_back(row < 0 ? 0 : values[first + row]);
  }
  return arranged;
}

std::vector<int> PackedMatrix::rows_by_column() const {
  std::vector<int> rows;
  for (auto band = bands_.begin(); band != bands_.end() && band->expert == 0; ++band) {
    for (int column = 0; column < band->num_strips * kStripWidth; ++column) {
      rows.push_back(row_of(*band, gated_, column));
    }
  }
  return rows;
}

}  // namespace tokenmill

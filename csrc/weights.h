// Matrices, read from a checkpoint and packed into strips.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"
#include "memory.h"
#include "pool.h"

namespace tokenmill {

constexpr int kMaxWidth = 1 << 22;  // Of any matrix or buffer; keeps index arithmetic in an int.

// A matrix of [outputs, inputs] in a file.
struct Source {
  std::string name, path;
  int64_t offset;
  Format format;  // kF32, kF16 or kBf16.
  int outputs, inputs;
  bool transposed;
};

struct WeightSpec {
  std::vector<Source> parts;  // Stacked; or, if gated, two that alternate panel by panel.
  bool gated;
  Format format;
  int int8_from;  // With int4, strips that reach this output or a later one get 8 bits.
  // Before quantising, even out the inputs, so that a few do not set the scale of their groups.
  bool balanced;
};

size_t strip_bytes(Format format, int depth);

class Weights {
 public:
  Weights(const WeightSpec& spec, const Kernels& kernels, Pool& pool, Arena& arena);

  // What the constructor would take from the arena.
  static size_t bytes_needed(const WeightSpec& spec);

  int outputs() const { return layout_.outputs; }
  int inputs() const { return layout_.inputs; }
  int depth() const { return layout_.depth; }
  int num_strips() const { return layout_.num_strips; }
  bool gated() const { return layout_.gated; }
  bool quantized() const { return layout_.format >= Format::kInt8; }

  Format format_of(int strip) const { return layout_.format_of(strip); }
  const uint8_t* strip(int index) const { return data_ + layout_.offset_of(index); }
  size_t num_bytes() const { return layout_.offset_of(layout_.num_strips); }
  int end_of_run(int strip) const;  // The first later strip of another format, or the end.

  // What activations are multiplied by before they are rotated and rounded.
  const float* input_scales() const { return input_scales_.data(); }

  // Puts one value per row of the parts in the order of the strips' columns.
  std::vector<float> arrange(const std::vector<float>& values) const;

 private:
  struct Layout {
    explicit Layout(const WeightSpec& spec);
    Format format_of(int strip) const { return strip < first_int8_strip ? format : Format::kInt8; }
    size_t offset_of(int strip) const;
    int row_of(int column) const;  // In the stacked parts; -1 for padding.

    Format format;
    bool gated;
    int outputs = 0, inputs, depth, num_strips, first_int8_strip;
  };
  class Reader;

  std::vector<float> input_sizes(Reader& reader, const Kernels& kernels, Pool& pool);

  Layout layout_;
  uint8_t* data_;
  std::vector<float> input_scales_;
};

}  // namespace tokenmill

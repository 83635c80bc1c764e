// GGUF's blocks, rearranged into the layout of weights/formats.h.
#include "weights/repack.h"

#include <cmath>
#include <cstring>
#include <stdexcept>

#include "weights/gguf_blocks.h"

namespace tokenmill {
namespace {

using gguf::Block, gguf::Stored, gguf::in_each_byte;

// Writes a word, and moves on to the next line.
void put(uint8_t*& to, uint32_t word) {
  std::memcpy(to, &word, 4);
  to += kLineBytes;
}

template <int kBits, int kFrom>
void put_plane(uint8_t*& to, const uint32_t* quads) {
  for (int line = 0; line < kBits; ++line) {
    uint32_t word = 0;
    for (int shift = 0; shift < 8; shift += kBits) {
      word |= (*quads++ >> kFrom & in_each_byte((1 << kBits) - 1)) << shift;
    }
    put(to, word);
  }
}

// A word gets two inputs of a group, and the same two of the next. Of each 16 inputs, 4i and 4i + 1
// come first, and then the others.
template <int kSize>
void weave_groups(Block& block) {
  typedef uint32_t Sixteen __attribute__((vector_size(16)));
  constexpr int kCount = kSize / 16;
#pragma GCC unroll 8
  for (int first = 0; first < 64; first += kSize / 2) {
    uint32_t* quads = block.quads + first;
    Sixteen plain[2][kCount], woven[kCount][2];
    std::memcpy(plain, quads, sizeof(plain));
    for (int i = 0; i < kCount; ++i) {
      woven[i][0] = (plain[0][i] & 0xffff) | plain[1][i] << 16;
      woven[i][1] = plain[0][i] >> 16 | (plain[1][i] & 0xffff0000);
    }
    std::memcpy(quads, woven, sizeof(woven));
  }
}

template <Format kFormat>
void encode(const Block& block, float factor, uint8_t* out, int column) {
  constexpr FormatInfo kThis = kInfo<kFormat>;
  constexpr int kLow = kLowBits<kFormat>, kKinds = 1 + kThis.has_minimum;
  const int place = kThis.scale == ScaleType::kF16 ? column : column % kLanes * 2 + column / kLanes;
  if constexpr (kThis.scale == ScaleType::kF32) {
    std::memcpy(out + 4 * column, &factor, 4);
  } else {
    std::memcpy(out + 2 * place, &block.scale, 2);
  }
  if (kThis.has_minimum) std::memcpy(out + kScaleBytes + 2 * place, &block.minimum, 2);
  uint8_t* to = out + kThis.scale_bytes + 4 * column;
  if constexpr (kThis.sub_bits > 0) {
    uint64_t stream = 0;
    int length = 0;
#pragma GCC unroll 32
    for (int i = 0; i < kKinds * kThis.block_size / kThis.group_size; ++i) {
      stream |= uint64_t(block.subs[i]) << length;
      if ((length += kThis.sub_bits) < 32) continue;
      put(to, uint32_t(stream));
      stream >>= 32;
      length -= 32;
    }
    if (length) put(to, uint32_t(stream));
  }
  for (int u = 0; u < kThis.block_size / kUnitSize; ++u) {
    put_plane<kLow, 0>(to, block.quads + 8 * u);
    if constexpr (kThis.bits > kLow) put_plane<kThis.bits - kLow, kLow>(to, block.quads + 8 * u);
  }
}

template <Format kFormat>
[[gnu::flatten]] bool repack_as(const uint8_t* rows, int count, int depth, uint8_t* strip,
                                int first_column, float factor) {
  constexpr FormatInfo kThis = kInfo<kFormat>;
  constexpr int kBytes = Stored<kThis.plain>::kBytes;
  constexpr uint16_t kExponent = kThis.scale == ScaleType::kF16 ? 0x7c00 : 0x7f80;
  const size_t num_blocks = depth / kThis.block_size;
  bool damaged = !std::isfinite(factor);
  for (size_t b = 0; b < num_blocks; ++b, strip += kThis.block_bytes) {
    for (int i = 0; i < count; ++i) {
      Block block;
      Stored<kThis.plain>::decode(rows + (i * num_blocks + b) * kBytes, block);
      if constexpr (kThis.narrow == Narrow::kTwins) weave_groups<kThis.group_size>(block);
      if constexpr (kThis.center == 128) {
        for (int q = 0; q < kThis.block_size / 4; ++q) block.quads[q] ^= in_each_byte(128);
      }
      if constexpr (kThis.scale != ScaleType::kF32)
        damaged |= (block.scale & kExponent) == kExponent;
      if constexpr (kThis.has_minimum) damaged |= (block.minimum & kExponent) == kExponent;
      encode<kFormat>(block, factor, strip, first_column + i);
    }
  }
  return !damaged;
}

template <class Result, int kFirst = 0, class Body>
Result with_imported(Format format, const Body& body) {
  if constexpr (kFirst == kNumFormats) {
    throw std::invalid_argument("that format is not an imported one");
  } else {
    if constexpr (kFormats[kFirst].rows == RowType::kBytes) {
      if (int(format) == kFirst) return body.template operator()<Format(kFirst)>();
    }
    return with_imported<Result, kFirst + 1>(format, body);
  }
}

}  // namespace

size_t stored_block_bytes(Format format) {
  return with_imported<size_t>(
      format, []<Format kFormat>() { return Stored<kInfo<kFormat>.plain>::kBytes; });
}

bool repack_rows(Format format, const uint8_t* rows, int count, int depth, uint8_t* strip,
                 int first_column, float factor) {
  return with_imported<bool>(format, [&]<Format kFormat>() {
    return repack_as<kFormat>(rows, count, depth, strip, first_column, factor);
  });
}

}  // namespace tokenmill

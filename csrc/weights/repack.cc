// GGUF's blocks, rearranged into the layout of weights/formats.h. A strip takes as many bytes as
// the file did, or nearly.
#include "weights/repack.h"

#include <cstring>
#include <stdexcept>

namespace tokenmill {
namespace {

// One column's block, taken apart.
struct Block {
  uint16_t scale, minimum;
  uint8_t subs[32];
  uint32_t quads[64];
};

template <class T>
T read(const uint8_t* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

constexpr uint32_t in_each_byte(uint32_t value) { return value * 0x01010101; }

// `bits` bits, from bit `shift`, of each of four bytes.
uint32_t quad(const uint8_t* bytes, int shift, int bits) {
  return read<uint32_t>(bytes) >> shift & in_each_byte((1 << bits) - 1);
}

// Byte j holds weights j and j + 16.
void read_nibbles(const uint8_t* bytes, uint32_t* quads) {
  for (int q = 0; q < 4; ++q) {
    quads[q] = quad(bytes + 4 * q, 0, 4);
    quads[q + 4] = quad(bytes + 4 * q, 4, 4);
  }
}

// Bit j of the word is the fifth bit of weight j.
void add_fifth_bits(uint32_t word, uint32_t* quads) {
  for (int q = 0; q < 8; ++q) quads[q] |= ((word >> 4 * q & 15) * 0x204081 & in_each_byte(1)) << 4;
}

// For unit u of a block of 256: `bits` bits from each of 32 bytes, moved up by `to`.
void add_plane(const uint8_t* bytes, int shift, int bits, int to, int u, Block& out) {
  for (int q = 0; q < 8; ++q) {
    const uint32_t part = quad(bytes + 4 * q, shift, bits) << to;
    out.quads[8 * u + q] = to ? out.quads[8 * u + q] | part : part;
  }
}

// The K types subtract their minimums, and the kernels add them.
uint16_t negated(const uint8_t* half) { return read<uint16_t>(half) ^ 0x8000; }

void read_k_header(const uint8_t* from, Block& out) {
  out.scale = read<uint16_t>(from);
  out.minimum = negated(from + 2);
  const uint8_t* s = from + 4;
  for (int g = 0; g < 4; ++g) {
    out.subs[g] = s[g] & 63;
    out.subs[8 + g] = s[g + 4] & 63;
    out.subs[4 + g] = (s[g + 8] & 15) | s[g] >> 6 << 4;
    out.subs[12 + g] = s[g + 8] >> 4 | s[g + 4] >> 6 << 4;
  }
}

// How GGUF stores a block of each format.
template <Format kFormat>
struct Stored;

template <>
struct Stored<Format::kQ8_0> {
  static constexpr int kBytes = 34;
  static void decode(const uint8_t* from, Block& out) {
    out.scale = read<uint16_t>(from);
    std::memcpy(out.quads, from + 2, 32);
  }
};

template <bool kHasMinimum, bool kHasFifthBits>
struct StoredNibbles {
  static constexpr int kBytes = 18 + 2 * kHasMinimum + 4 * kHasFifthBits;
  static void decode(const uint8_t* from, Block& out) {
    out.scale = read<uint16_t>(from);
    if (kHasMinimum) out.minimum = read<uint16_t>(from + 2);
    read_nibbles(from + kBytes - 16, out.quads);
    if constexpr (kHasFifthBits) add_fifth_bits(read<uint32_t>(from + kBytes - 20), out.quads);
  }
};

template <>
struct Stored<Format::kQ4_0> : StoredNibbles<false, false> {};
template <>
struct Stored<Format::kQ4_1> : StoredNibbles<true, false> {};
template <>
struct Stored<Format::kQ5_0> : StoredNibbles<false, true> {};
template <>
struct Stored<Format::kQ5_1> : StoredNibbles<true, true> {};
template <>
struct Stored<Format::kIq4Nl> : StoredNibbles<false, false> {};

template <>
struct Stored<Format::kMxfp4> {
  static constexpr int kBytes = 17;
  // The scale is 2^(e - 128), since the table is doubled. An e of 255 means NaN, and the two
  // smallest scales are subnormal, which a step takes as zero.
  static void decode(const uint8_t* from, Block& out) {
    out.scale = from[0] == 255 ? 0x7fc0 : from[0] ? (from[0] - 1) << 7 : 0;
    read_nibbles(from + 1, out.quads);
  }
};

template <>
struct Stored<Format::kQ2K> {
  static constexpr int kBytes = 84;
  static void decode(const uint8_t* from, Block& out) {
    out.scale = read<uint16_t>(from + 80);
    out.minimum = negated(from + 82);
    for (int g = 0; g < 16; ++g) {
      out.subs[g] = from[g] & 15;
      out.subs[16 + g] = from[g] >> 4;
    }
    for (int u = 0; u < 8; ++u) add_plane(from + 16 + u / 4 * 32, u % 4 * 2, 2, 0, u, out);
  }
};

template <>
struct Stored<Format::kQ3K> {
  static constexpr int kBytes = 110;
  static void decode(const uint8_t* from, Block& out) {
    out.scale = read<uint16_t>(from + 108);
    const uint8_t* s = from + 96;
    for (int g = 0; g < 16; ++g) {
      out.subs[g] = (s[g % 8] >> g / 8 * 4 & 15) | (s[8 + g % 4] >> g / 4 * 2 & 3) << 4;
    }
    for (int u = 0; u < 8; ++u) {
      add_plane(from + 32 + u / 4 * 32, u % 4 * 2, 2, 0, u, out);
      add_plane(from, u, 1, 2, u, out);
    }
  }
};

template <>
struct Stored<Format::kQ4K> {
  static constexpr int kBytes = 144;
  static void decode(const uint8_t* from, Block& out) {
    read_k_header(from, out);
    for (int u = 0; u < 8; ++u) add_plane(from + 16 + u / 2 * 32, u % 2 * 4, 4, 0, u, out);
  }
};

template <>
struct Stored<Format::kQ5K> {
  static constexpr int kBytes = 176;
  static void decode(const uint8_t* from, Block& out) {
    read_k_header(from, out);
    for (int u = 0; u < 8; ++u) {
      add_plane(from + 48 + u / 2 * 32, u % 2 * 4, 4, 0, u, out);
      add_plane(from + 16, u, 1, 4, u, out);
    }
  }
};

template <>
struct Stored<Format::kQ6K> {
  static constexpr int kBytes = 210;
  static void decode(const uint8_t* from, Block& out) {
    out.scale = read<uint16_t>(from + 208);
    for (int g = 0; g < 16; ++g) out.subs[g] = from[192 + g] ^ 128;
    for (int u = 0; u < 8; ++u) {
      add_plane(from + u / 4 * 64 + u % 2 * 32, u % 4 / 2 * 4, 4, 0, u, out);
      add_plane(from + 128 + u / 4 * 32, u % 4 * 2, 2, 4, u, out);
    }
  }
};

template <>
struct Stored<Format::kIq4Xs> {
  static constexpr int kBytes = 136;
  static void decode(const uint8_t* from, Block& out) {
    out.scale = read<uint16_t>(from);
    const int high = read<uint16_t>(from + 2);
    for (int g = 0; g < 8; ++g) {
      out.subs[g] = (from[4 + g / 2] >> g % 2 * 4 & 15) | (high >> 2 * g & 3) << 4;
      read_nibbles(from + 8 + 16 * g, out.quads + 8 * g);
    }
  }
};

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

template <Format kFormat>
void encode(const Block& block, uint8_t* out, int column) {
  constexpr FormatInfo kThis = kInfo<kFormat>;
  constexpr int kLow = kLowBits<kFormat>, kKinds = 1 + kThis.has_minimum;
  const int place = kThis.scale == ScaleType::kF16 ? column : column % kLanes * 2 + column / kLanes;
  std::memcpy(out + 2 * place, &block.scale, 2);
  if (kThis.has_minimum) std::memcpy(out + kScaleBytes + 2 * place, &block.minimum, 2);
  uint8_t* to = out + kKinds * kScaleBytes + 4 * column;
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
bool repack_as(const uint8_t* rows, int count, int depth, uint8_t* strip, int first_column) {
  constexpr FormatInfo kThis = kInfo<kFormat>;
  constexpr int kBytes = Stored<kFormat>::kBytes;
  constexpr uint16_t kExponent = kThis.scale == ScaleType::kF16 ? 0x7c00 : 0x7f80;
  const size_t num_blocks = depth / kThis.block_size;
  bool damaged = false;
  for (size_t b = 0; b < num_blocks; ++b, strip += kThis.block_bytes) {
    for (int i = 0; i < count; ++i) {
      Block block;
      Stored<kFormat>::decode(rows + (i * num_blocks + b) * kBytes, block);
      damaged |= (block.scale & kExponent) == kExponent;
      if constexpr (kThis.has_minimum) damaged |= (block.minimum & kExponent) == kExponent;
      encode<kFormat>(block, strip, first_column + i);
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
  return with_imported<size_t>(format, []<Format kFormat>() { return Stored<kFormat>::kBytes; });
}

bool repack_rows(Format format, const uint8_t* rows, int count, int depth, uint8_t* strip,
                 int first_column) {
  return with_imported<bool>(format, [&]<Format kFormat>() {
    return repack_as<kFormat>(rows, count, depth, strip, first_column);
  });
}

}  // namespace tokenmill

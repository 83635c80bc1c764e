// How a block of each of GGUF's types comes apart into codes and scales.
#pragma once

#include <bit>
#include <cstring>
#include <initializer_list>

#include "weights/formats.h"
#include "weights/grids.h"

namespace tokenmill::gguf {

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

// Four numbers of kBits bits each, the first in the lowest bits, to a byte each.
template <int kBits>
constexpr uint32_t spread(uint32_t bits) {
  if (kBits == 1) return (bits & 15) * 0x204081 & in_each_byte(1);
  constexpr uint32_t kPair = (1 << 2 * kBits) - 1;
  const uint32_t pairs = (bits & kPair) | (bits >> 2 * kBits & kPair) << 16;
  return (pairs | pairs << (8 - kBits)) & in_each_byte((1 << kBits) - 1);
}

// `bits` bits, from bit `shift`, of each of four bytes.
inline uint32_t quad(const uint8_t* bytes, int shift, int bits) {
  return read<uint32_t>(bytes) >> shift & in_each_byte((1 << bits) - 1);
}

// Byte j holds weights j and j + 16.
inline void read_nibbles(const uint8_t* bytes, uint32_t* quads) {
  for (int q = 0; q < 4; ++q) {
    quads[q] = quad(bytes + 4 * q, 0, 4);
    quads[q + 4] = quad(bytes + 4 * q, 4, 4);
  }
}

// Bit j of the word is the fifth bit of weight j.
inline void add_fifth_bits(uint32_t word, uint32_t* quads) {
  for (int q = 0; q < 8; ++q) quads[q] |= spread<1>(word >> 4 * q) << 4;
}

// For unit u of a block of 256: `bits` bits from each of 32 bytes, moved up by `to`.
inline void add_plane(const uint8_t* bytes, int shift, int bits, int to, int u, Block& out) {
  for (int q = 0; q < 8; ++q) {
    const uint32_t part = quad(bytes + 4 * q, shift, bits) << to;
    out.quads[8 * u + q] = to ? out.quads[8 * u + q] | part : part;
  }
}

// The K types subtract their minimums, and the kernels add them.
inline uint16_t negated(const uint8_t* half) { return read<uint16_t>(half) ^ 0x8000; }

inline void read_k_header(const uint8_t* from, Block& out) {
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
#pragma GCC unroll 8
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

template <>
struct Stored<Format::kQ1_0> {
  static constexpr int kBytes = 18;
  static void decode(const uint8_t* from, Block& out) {
    out.scale = read<uint16_t>(from);
    for (int q = 0; q < 32; ++q) out.quads[q] = spread<1>(from[2 + q / 2] >> q % 2 * 4);
  }
};

template <>
struct Stored<Format::kQ2_0> {
  static constexpr int kBytes = 18;
  static void decode(const uint8_t* from, Block& out) {
    out.scale = read<uint16_t>(from);
    for (int q = 0; q < 16; ++q) out.quads[q] = spread<2>(from[2 + q]);
  }
};

template <>
struct Stored<Format::kTq1_0> {
  static constexpr int kBytes = 54;
  // A byte is a fraction of 256, whose first digits in base 3 are codes. In each run of bytes, the
  // first digits are consecutive weights, then the second digits, and so on.
  static void decode(const uint8_t* from, Block& out) {
    out.scale = read<uint16_t>(from + 52);
    auto* codes = reinterpret_cast<uint8_t*>(out.quads);
    for (const int length : {32, 16, 4}) {
      for (int power = 1; power <= (length == 4 ? 27 : 81); power *= 3) {
        for (int j = 0; j < length; ++j) *codes++ = uint8_t(from[j] * power) * 3 >> 8;
      }
      from += length;
    }
  }
};

template <>
struct Stored<Format::kTq2_0> {
  static constexpr int kBytes = 66;
  static void decode(const uint8_t* from, Block& out) {
    out.scale = read<uint16_t>(from + 64);
    for (int u = 0; u < 8; ++u) add_plane(from + u / 4 * 32, u % 4 * 2, 2, 0, u, out);
  }
};

template <>
struct Stored<Format::kNvfp4> {
  static constexpr int kBytes = 36;
  // The block's scale is its tensor's. A sub-scale is half of an E4M3 value, since the table is
  // doubled. ggml ignores its sign, and takes 0x7f as zero. Ours have no zero, so the codes do.
  static void decode(const uint8_t* from, Block& out) {
    for (int g = 0; g < 4; ++g) {
      const int exponent = from[g] >> 3 & 15, fraction = from[g] & 7;
      const int size = exponent ? (8 + fraction) << (exponent - 1) : fraction;  // In 2^-10.
      static_assert(kLeastSubExponent == -10);
      const bool is_zero = size == 0 || from[g] == 0x7f;
      out.subs[g] = is_zero ? 0 : (std::bit_cast<uint32_t>(float(size)) >> 20) - (127 << 3);
      for (int q = 0; q < 4; ++q) {
        out.quads[4 * g + q] = is_zero ? 0 : quad(from + 4 + 8 * g + q % 2 * 4, q / 2 * 4, 4);
      }
    }
  }
};

// The types of grids have 32 runs of 8 weights. Bit j of `flags` is the highest of weight j's code.
template <int kBits>
void set_run(int run, uint32_t coordinates, uint32_t flags, Block& out) {
  constexpr int kStep = kBits == 3 ? 2 : 4;
  for (int q = 0; q < 2; ++q) {
    out.quads[2 * run + q] = spread<kStep>(coordinates >> 4 * kStep * q) | spread<1>(flags >> 4 * q)
                                                                               << (kBits - 1);
  }
}

// Seven signs are stored, and an even number of the eight is negative.
inline uint32_t even_signs(uint32_t bits) {
  return (bits & 127) | __builtin_parity(bits & 127) << 7;
}

inline void read_sub_nibbles(const uint8_t* from, int count, Block& out) {
  for (int g = 0; g < count; ++g) out.subs[g] = from[g / 2] >> g % 2 * 4 & 15;
}

template <>
struct Stored<Format::kIq1S> {
  static constexpr int kBytes = 50;
  // A group adds an eighth to its points or takes it off. For the second, its points and its scale
  // are both negated, so three codes do.
  static void decode(const uint8_t* from, Block& out) {
    out.scale = read<uint16_t>(from);
    for (int run = 0; run < 32; ++run) {
      const int word = read<uint16_t>(from + 34 + run / 4 * 2), sub = word >> 12 & 7;
      const uint32_t point = kIq1Grid[from[2 + run] | (word >> run % 4 * 3 & 7) << 8];
      out.subs[run / 4] = word >> 15 ? 7 - sub : 8 + sub;
      set_run<3>(run, word >> 15 ? 0xaaaa - point : point, 0, out);
    }
  }
};

template <>
struct Stored<Format::kIq1M> {
  static constexpr int kBytes = 56;
  static void decode(const uint8_t* from, Block& out) {
    out.scale = 0;
    for (int i = 0; i < 4; ++i) {
      const int word = read<uint16_t>(from + 48 + 2 * i);
      out.scale |= word >> 12 << 4 * i;
      for (int g = 0; g < 4; ++g) out.subs[4 * i + g] = word >> 3 * g & 7;
    }
    for (int run = 0; run < 32; ++run) {
      const int high = from[32 + run / 2] >> run % 2 * 4;
      set_run<3>(run, kIq1Grid[from[run] | (high & 7) << 8], high & 8 ? 255 : 0, out);
    }
  }
};

template <>
struct Stored<Format::kIq2Xxs> {
  static constexpr int kBytes = 66;
  static void decode(const uint8_t* from, Block& out) {
    out.scale = read<uint16_t>(from);
    for (int run = 0; run < 32; ++run) {
      const uint8_t* group = from + 2 + run / 4 * 8;
      const uint32_t word = read<uint32_t>(group + 4);
      out.subs[run / 4] = word >> 28;
      set_run<3>(run, kIq2XxsGrid[group[run % 4]], even_signs(word >> run % 4 * 7), out);
    }
  }
};

template <>
struct Stored<Format::kIq2Xs> {
  static constexpr int kBytes = 74;
  static void decode(const uint8_t* from, Block& out) {
    out.scale = read<uint16_t>(from);
    read_sub_nibbles(from + 66, 16, out);
    for (int run = 0; run < 32; ++run) {
      const int word = read<uint16_t>(from + 2 + 2 * run);
      set_run<3>(run, kIq2XsGrid[word & 511], even_signs(word >> 9), out);
    }
  }
};

template <>
struct Stored<Format::kIq2S> {
  static constexpr int kBytes = 82;
  static void decode(const uint8_t* from, Block& out) {
    out.scale = read<uint16_t>(from);
    read_sub_nibbles(from + 74, 16, out);
    for (int run = 0; run < 32; ++run) {
      const int high = from[66 + run / 4] >> run % 4 * 2 & 3;
      set_run<3>(run, kIq2SGrid[from[2 + run] | high << 8], from[34 + run], out);
    }
  }
};

template <>
struct Stored<Format::kIq3Xxs> {
  static constexpr int kBytes = 98;
  static void decode(const uint8_t* from, Block& out) {
    out.scale = read<uint16_t>(from);
    for (int run = 0; run < 32; ++run) {
      const auto point = [&](int i) -> uint32_t { return kIq3XxsGrid[from[2 + i]]; };
      const uint32_t word = read<uint32_t>(from + 66 + run / 4 * 4);
      out.subs[run / 4] = word >> 28;
      set_run<4>(run, point(2 * run) | point(2 * run + 1) << 16, even_signs(word >> run % 4 * 7),
                 out);
    }
  }
};

template <>
struct Stored<Format::kIq3S> {
  static constexpr int kBytes = 110;
  static void decode(const uint8_t* from, Block& out) {
    out.scale = read<uint16_t>(from);
    read_sub_nibbles(from + 106, 8, out);
    const auto point = [&](int i) -> uint32_t {
      return kIq3SGrid[from[2 + i] | (from[66 + i / 8] >> i % 8 & 1) << 8];
    };
    for (int run = 0; run < 32; ++run) {
      set_run<4>(run, point(2 * run) | point(2 * run + 1) << 16, from[74 + run], out);
    }
  }
};

}  // namespace tokenmill::gguf

// The formats in which weights are packed. One table describes them, and packing, the kernels and
// Python all read it.
//
// The kernels include this file, so it holds only plain data (see targets/kernels.h).
#pragma once

#include <stdint.h>

namespace tokenmill {

// Every target computes on 16 logical lanes, whatever its registers hold, so sums fold alike.
constexpr int kLanes = 16;

// Weights lie in strips of 32 output columns: two panels of one vector each. A strip is
// contiguous, and its depth (the number of inputs) is padded with zeros to whole blocks.
constexpr int kStripWidth = 2 * kLanes;
constexpr int kLineBytes = kStripWidth * 4;   // One word for each column of a strip.
constexpr int kScaleBytes = kStripWidth * 2;  // One 16-bit float for each.

// The inputs that share a scale in our own integer formats. Buffers are padded to a multiple.
constexpr int kGroupSize = 64;

// A strip of an integer format is a run of blocks. A line is one word for each of its 32 columns,
// and a quad is four consecutive inputs, one in each byte of a word. A block holds:
//
//   scales      a 16-bit float for each column: halves in order, or 16 words of two bf16 values,
//               the first panel's in the low half. NVFP4 has a line of floats.
//   minimums    halves, if the format has them
//   sub-scales  lines that form a bit stream for each column: every group's sub-scale, and then
//               every group's sub-minimum
//   units       for each 32 inputs, the lines of the codes' low bits and then those of the rest.
//               In a plane of n bits, quad q is at bit q * n % 8 of each byte of line q * n / 8.
//               A word of int16 holds two inputs.
constexpr int kUnitSize = 32;

// Indexes kFormats.
enum class Format {
  kF32,   // [depth][32] floats
  kF16,   // [depth][32] halves
  kBf16,  // [depth / 2][32] words, the even input in the low half

  // Rounded by us, in blocks of 64 inputs.
  kInt16,
  kInt15,  // A little coarser, so that a weight plus an activation fits in 16 bits.
  kInt8,
  kInt8Narrow,  // A little coarser, for CPUs that add products fastest in 16 bits.
  kInt6,
  kInt5,
  kInt4,

  // Imported from files that are already quantised. They keep the file's codes and scales.
  kQ8_0,
  kQ4_0,
  kQ4_1,
  kQ5_0,
  kQ5_1,
  kIq4Nl,
  kMxfp4,
  kQ2K,
  kQ3K,
  kQ4K,
  kQ5K,
  kQ6K,
  kIq4Xs,
  kQ1_0,
  kQ2_0,
  kTq1_0,
  kTq2_0,
  kNvfp4,

  // A file has points of a grid. These have a code for each weight, and so take more room.
  kIq1S,
  kIq1M,
  kIq2Xxs,
  kIq2Xs,
  kIq2S,
  kIq3Xxs,
  kIq3S,

  // The narrow formats follow, in the order of kNarrowed.
};
constexpr int kNumPlainFormats = int(Format::kIq3S) + 1;

// x86 without VNNI adds products of bytes fastest in 16 bits. A word then keeps two sums: its low
// half for inputs 4i and 4i + 1, and its high half for the others. Widening them multiplies each by
// an integer at no cost. A narrow format has an imported format's weights, and uses that integer.
enum class Narrow {
  kNo,
  // For values that fill a byte. Two words make two sums of four inputs, and the integers give each
  // four a scale of their own, which keeps the sum small.
  kQuads,
  // For small values with sub-scales. Two groups are woven together, one in each half, and share
  // the rows' scale. The integers are their sub-scales.
  kTwins,
};

// What rows of activations become before they meet a format's weights.
enum class RowType {
  kFloats,
  kShorts,
  kRotatedBytes,  // The weights were rotated too.
  kBytes,         // For imported formats.
};

enum class ScaleType { kNone, kBf16, kF16, kF32 };

// What a sub-scale's bits s stand for, before sub_zero is taken off.
enum class SubType {
  kInteger,
  kOdd,    // 2s + 1
  kFloat,  // Five bits of exponent, from 2^kLeastSubExponent, and three of fraction.
};
constexpr int kLeastSubExponent = -10;

// A weight is scale * (value - zero) + minimum, where the value is its code or table[code].
struct FormatInfo {
  const char* name;
  RowType rows;
  int bits;            // Of one code.
  int group_size = 0;  // The inputs that share a scale.
  ScaleType scale = ScaleType::kNone;
  int zero = 0;
  bool has_minimum = false;
  const int8_t* table = nullptr;
  // With these, a block has one float scale and minimum. Those of each group are multiples of
  // them: (sub-scale - sub_zero) * sub_unit * scale, and sub-minimum * minimum.
  int sub_bits = 0, sub_zero = 0;
  // Values lie within this distance of it, which lets x86 add products in 16 bits. If it is 0,
  // values are any signed bytes.
  int center = 0;
  // x86 keeps two such sums for a group: of inputs 4i and 4i + 1, and of the rest. Each is at most
  // the product of the two sides' Euclidean lengths. If this is not 0, rows are rounded to at most
  // this length over those inputs, and weights to 32,767 over it. For rows of shorts it is
  // the largest code instead, and weights keep to 32,767 less it.
  int row_length = 0;
  int block_size = 0;  // If not given, 256 with sub-scales, and otherwise a group.
  SubType sub_type = SubType::kInteger;
  float sub_unit = 1;

  // Derived by `completed`.
  int scale_bytes = 0, header_bytes = 0, block_bytes = 0;

  bool is_pairable = false;
  int largest_row_code = 127;  // Of rows of bytes.
  Narrow narrow = Narrow::kNo;
  Format plain = {};  // The format that a narrow one has the weights of. Otherwise, itself.
};

consteval FormatInfo completed(FormatInfo format) {
  const bool floats = format.rows == RowType::kFloats;
  format.block_size = format.block_size                ? format.block_size
                      : format.sub_bits                ? 256
                      : format.rows == RowType::kBytes ? format.group_size
                                                       : kGroupSize;
  if (!floats) {
    const int kinds = 1 + format.has_minimum;
    const int sub_bits = kinds * format.block_size / format.group_size * format.sub_bits;
    format.scale_bytes = format.scale == ScaleType::kF32 ? kLineBytes : kinds * kScaleBytes;
    format.header_bytes = format.scale_bytes + (sub_bits + 31) / 32 * kLineBytes;
  }
  format.block_bytes = format.header_bytes + format.block_size * kStripWidth * format.bits / 8;
  return format;
}

constexpr int8_t kIq4Table[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                  1,    13,   25,  38,  53,  69,  89,  113};
// Fitted to groups of 64 Gaussian values whose extreme is negative, plus 32.
constexpr int8_t kInt4Table[16] = {0, 7, 12, 16, 20, 23, 26, 29, 32, 35, 38, 41, 44, 48, 52, 58};
// Twice the values of E2M1, plus 16.
constexpr int8_t kFp4Table[16] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};
constexpr int8_t kSignTable[16] = {0, 2};
// Eight times -1, 0 and 1 with an eighth added, and then with it taken off, plus 16.
constexpr int8_t kIq1Table[16] = {9, 17, 25, 0, 7, 15, 23};
// The highest bit of these codes is the sign. The last table has 16 added.
constexpr int8_t kIq2Table[16] = {8, 25, 43, 0, -8, -25, -43};
constexpr int8_t kIq3XxsTable[16] = {4,  12,  20,  28,  36,  44,  52,  62,
                                     -4, -12, -20, -28, -36, -44, -52, -62};
constexpr int8_t kIq3STable[16] = {17, 19, 21, 23, 25, 27, 29, 31, 15, 13, 11, 9, 7, 5, 3, 1};

// clang-format off
constexpr FormatInfo kPlainFormats[kNumPlainFormats] = {
  //         name      rows                    bits group scale            zero minimum table   sub     center row length
  completed({"F32",    RowType::kFloats,       32}),
  completed({"F16",    RowType::kFloats,       16}),
  completed({"BF16",   RowType::kFloats,       16}),
  completed({"INT16",  RowType::kShorts,       16,  64, ScaleType::kBf16}),
  completed({"INT15",  RowType::kShorts,       16,  64, ScaleType::kBf16, 0, false, nullptr,    0, 0,   0, 20479}),
  completed({"INT8",   RowType::kRotatedBytes, 8,   64, ScaleType::kBf16}),
  completed({"INT8N",  RowType::kRotatedBytes, 8,   32, ScaleType::kBf16, 128, false, nullptr,  0, 0,   128, 181}),
  completed({"INT6",   RowType::kRotatedBytes, 6,   64, ScaleType::kBf16, 32, false, nullptr,   0, 0,   32, 256}),
  completed({"INT5",   RowType::kRotatedBytes, 5,   64, ScaleType::kBf16, 16, false, nullptr,   0, 0,   16, 256}),
  completed({"INT4",   RowType::kRotatedBytes, 4,   64, ScaleType::kBf16, 32, false, kInt4Table, 0, 0,  32, 256}),
  completed({"Q8_0",   RowType::kBytes,        8,   32, ScaleType::kF16}),
  completed({"Q4_0",   RowType::kBytes,        4,   32, ScaleType::kF16,  8,  false, nullptr,   0, 0,   8}),
  completed({"Q4_1",   RowType::kBytes,        4,   32, ScaleType::kF16,  0,  true,  nullptr,   0, 0,   8}),
  completed({"Q5_0",   RowType::kBytes,        5,   32, ScaleType::kF16,  16, false, nullptr,   0, 0,   16}),
  completed({"Q5_1",   RowType::kBytes,        5,   32, ScaleType::kF16,  0,  true,  nullptr,   0, 0,   16}),
  completed({"IQ4_NL", RowType::kBytes,        4,   32, ScaleType::kF16,  0,  false, kIq4Table}),
  completed({"MXFP4",  RowType::kBytes,        4,   32, ScaleType::kBf16, 16, false, kFp4Table, 0, 0,   16}),
  completed({"Q2_K",   RowType::kBytes,        2,   16, ScaleType::kF16,  0,  true,  nullptr,   4, 0,   2}),
  completed({"Q3_K",   RowType::kBytes,        3,   16, ScaleType::kF16,  4,  false, nullptr,   6, 32,  4}),
  completed({"Q4_K",   RowType::kBytes,        4,   32, ScaleType::kF16,  0,  true,  nullptr,   6, 0,   8}),
  completed({"Q5_K",   RowType::kBytes,        5,   32, ScaleType::kF16,  0,  true,  nullptr,   6, 0,   16}),
  completed({"Q6_K",   RowType::kBytes,        6,   16, ScaleType::kF16,  32, false, nullptr,   8, 128, 32}),
  completed({"IQ4_XS", RowType::kBytes,        4,   32, ScaleType::kF16,  0,  false, kIq4Table, 6, 32}),
  //         name       rows             bits group scale        zero minimum table        sub    center length block sub-scale's type and unit
  completed({"Q1_0",    RowType::kBytes, 1, 32, ScaleType::kF16, 1,  false, kSignTable,   0, 0,  1,  0, 128}),
  completed({"Q2_0",    RowType::kBytes, 2, 32, ScaleType::kF16, 1,  false, nullptr,      0, 0,  1,  0, 64}),
  completed({"TQ1_0",   RowType::kBytes, 2, 32, ScaleType::kF16, 1,  false, nullptr,      0, 0,  1,  0, 256}),
  completed({"TQ2_0",   RowType::kBytes, 2, 32, ScaleType::kF16, 1,  false, nullptr,      0, 0,  1,  0, 256}),
  completed({"NVFP4",   RowType::kBytes, 4, 16, ScaleType::kF32, 16, false, kFp4Table,    8, 0,  16, 0, 64,  SubType::kFloat}),
  completed({"IQ1_S",   RowType::kBytes, 2, 32, ScaleType::kF16, 16, false, kIq1Table,    4, 16, 16, 0, 256, SubType::kOdd, 0.125}),
  completed({"IQ1_M",   RowType::kBytes, 3, 16, ScaleType::kF16, 16, false, kIq1Table,    3, 0,  16, 0, 256, SubType::kOdd, 0.125}),
  completed({"IQ2_XXS", RowType::kBytes, 3, 32, ScaleType::kF16, 0,  false, kIq2Table,    4, 0,  0,  0, 256, SubType::kOdd, 0.125}),
  completed({"IQ2_XS",  RowType::kBytes, 3, 16, ScaleType::kF16, 0,  false, kIq2Table,    4, 0,  0,  0, 256, SubType::kOdd, 0.125}),
  completed({"IQ2_S",   RowType::kBytes, 3, 16, ScaleType::kF16, 0,  false, kIq2Table,    4, 0,  0,  0, 256, SubType::kOdd, 0.125}),
  completed({"IQ3_XXS", RowType::kBytes, 4, 32, ScaleType::kF16, 0,  false, kIq3XxsTable, 4, 0,  0,  0, 256, SubType::kOdd, 0.25}),
  completed({"IQ3_S",   RowType::kBytes, 4, 32, ScaleType::kF16, 16, false, kIq3STable,   4, 0,  16, 0, 256, SubType::kOdd}),
};

constexpr struct { const char* name; Format plain; } kNarrowed[] = {
  {"Q8_0N", Format::kQ8_0}, {"IQ4_NLN", Format::kIq4Nl}, {"IQ4_XSN", Format::kIq4Xs},
  {"IQ2_XXSN", Format::kIq2Xxs}, {"IQ2_XSN", Format::kIq2Xs}, {"IQ2_SN", Format::kIq2S},
  {"IQ3_XXSN", Format::kIq3Xxs},
  {"Q2_KN", Format::kQ2K}, {"Q3_KN", Format::kQ3K}, {"Q4_KN", Format::kQ4K},
  {"Q5_KN", Format::kQ5K}, {"Q6_KN", Format::kQ6K},
};
// clang-format on

// Rows for these leave room to add a weight, less its center, as Winograd's identity needs. That
// costs little: the weights are much coarser, or llama.cpp rounds its rows in far larger groups.
constexpr Format kPairable[] = {Format::kInt15, Format::kInt6, Format::kInt5,
                                Format::kInt4,  Format::kQ2K,  Format::kQ3K,
                                Format::kQ4K,   Format::kQ5K,  Format::kQ6K};

constexpr int kNumFormats = kNumPlainFormats + sizeof(kNarrowed) / sizeof(kNarrowed[0]);

struct FormatTable {
  FormatInfo rows[kNumFormats];
};

consteval FormatTable all_formats() {
  FormatTable table{};
  FormatInfo* row = table.rows;
  for (int index = 0; index < kNumPlainFormats; ++index, ++row) {
    *row = kPlainFormats[index];
    row->plain = Format(index);
  }
  for (const auto& each : kNarrowed) {
    *row = table.rows[int(each.plain)];
    row->name = each.name;
    row->narrow = row->center ? Narrow::kTwins : Narrow::kQuads;
    // Whole bytes are raised as they are packed, so that tiles can read them in place.
    if (row->bits == 8) row->zero = row->center = 128;
    ++row;
  }
  for (const Format format : kPairable) {
    FormatInfo& info = table.rows[int(format)];
    info.is_pairable = true;
    if (info.center) info.largest_row_code = 128 - info.center;
  }
  return table;
}

constexpr FormatTable kFormatTable = all_formats();
static constexpr const FormatInfo (&kFormats)[kNumFormats] = kFormatTable.rows;

template <Format kFormat>
constexpr FormatInfo kInfo = kFormats[int(kFormat)];

// A code of 3, 5 or 6 bits is split in two planes: this many low bits, and the rest.
template <Format kFormat>
constexpr int kLowBits = 1 << (31 - __builtin_clz(kInfo<kFormat>.bits));

}  // namespace tokenmill

#include "weights/stored_matrix.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "runtime/check.h"
#include "weights/repack.h"

namespace tokenmill {
namespace {

constexpr int64_t kMaxOffset = int64_t{1} << 60;

template <class Element>
bool all_finite(const uint8_t* data, size_t bytes, Element exponent) {
  Element found = 0;
  for (size_t at = 0; at < bytes; at += sizeof(Element)) {
    Element bits;
    std::memcpy(&bits, data + at, sizeof(Element));
    found |= (bits & exponent) == exponent;
  }
  return !found;
}

bool all_finite(Format format, const uint8_t* data, size_t bytes) {
  if (format == Format::kF32) return all_finite<uint32_t>(data, bytes, 0x7f800000);
  return all_finite<uint16_t>(data, bytes, format == Format::kF16 ? 0x7c00 : 0x7f80);
}

template <size_t kBytes>
void gather_columns(const uint8_t* data, const StoredMatrix& matrix, int first, int step, int count,
                    uint8_t* out) {
  for (size_t k = 0; k < size_t(matrix.inputs); ++k) {
    for (size_t i = 0; i < size_t(count); ++i) {
      std::memcpy(out + (i * matrix.inputs + k) * kBytes,
                  data + (k * matrix.outputs + first + i * step) * kBytes, kBytes);
    }
  }
}

size_t scale_bytes(const StoredScales& scales) {
  return scales.dtype == "E8M0" ? 1 : kFormats[int(format_named(scales.dtype))].bits / 8;
}

size_t table_bytes(const StoredMatrix& matrix) {
  const StoredScales& scales = *matrix.scales;
  require(scales.rows > 0 && scales.rows <= kMaxWidth && scales.columns > 0 &&
              scales.columns <= kMaxWidth && scales.offset >= 0 && scales.offset < kMaxOffset &&
              (scales.dtype == "E8M0" || scale_bytes(scales) > 1),
          "a matrix has bad scales");
  return size_t(divide_up(matrix.outputs, scales.rows)) * divide_up(matrix.inputs, scales.columns) *
         scale_bytes(scales);
}

size_t bytes_of_row(Format format, int inputs) {
  const FormatInfo& info = kFormats[int(format)];
  if (info.rows == RowType::kFloats) return size_t(inputs) * info.bits / 8;
  return inputs / info.block_size * stored_block_bytes(format);
}

size_t bytes_of_stored_row(const StoredMatrix& matrix) {
  if (matrix.dtype == "F8_E4M3") return matrix.inputs;
  if (matrix.dtype == "MXFP4_SPLIT") return matrix.inputs / 2;
  return bytes_of_row(format_named(matrix.dtype), matrix.inputs);
}

// From adjacent nibbles to GGUF's order, which has weights j and j + 16 in byte j.
void reorder_nibbles(const uint8_t* __restrict from, uint8_t* __restrict to) {
  for (int k = 0; k < 8; ++k) {
    to[2 * k] = (from[k] & 15) | from[k + 8] << 4;
    to[2 * k + 1] = from[k] >> 4 | (from[k + 8] & 0xf0);
  }
}

float read_scale(const StoredScales& scales, const uint8_t* from) {
  if (scales.dtype == "E8M0") return *from == 255 ? NAN : std::ldexp(1.f, *from - 127);
  uint32_t bits = 0;
  std::memcpy(&bits, from, scale_bytes(scales));
  if (scales.dtype == "F16") return half_to_float(bits);
  return std::bit_cast<float>(scales.dtype == "BF16" ? bits << 16 : bits);
}

const std::array<float, 256> kE4m3 = [] {
  std::array<float, 256> values;
  for (int code = 0; code < 256; ++code) {
    const int exponent = code >> 3 & 15, fraction = code & 7;
    const float size = std::ldexp(float(exponent ? 8 + fraction : 2 * fraction), exponent - 10);
    values[code] = (code & 127) == 127 ? NAN : code >> 7 ? -size : size;
  }
  return values;
}();

}  // namespace

StoredMatrix stacked_matrix(StoredMatrix matrix, int index) {
  matrix.offset += size_t(index) * matrix.outputs * bytes_of_stored_row(matrix);
  if (matrix.scales) matrix.scales->offset += index * table_bytes(matrix);
  return matrix;
}

Format format_named(const std::string& name) {
  for (int index = 0; index < kNumFormats; ++index) {
    if (name == kFormats[index].name) return Format(index);
  }
  throw std::invalid_argument("no format is named " + name);
}

Format format_read_from(const std::string& dtype) {
  if (dtype == "F8_E4M3") return Format::kF32;
  if (dtype == "MXFP4_SPLIT") return Format::kMxfp4;
  const Format format = format_named(dtype);
  const FormatInfo& info = kFormats[int(format)];
  require(info.rows == RowType::kFloats || (info.rows == RowType::kBytes && info.plain == format),
          "no file has that type");
  return format;
}

float half_to_float(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  if (exponent == 31) return NAN;
  const float size = std::ldexp(float(exponent ? 1024 + fraction : 2 * fraction), exponent - 25);
  return bits >> 15 ? -size : size;
}

MatrixReader::MatrixReader(const StoredMatrix& matrix)
    : matrix_(matrix), format_(format_read_from(matrix.dtype)), file_(open(matrix.path)) {
  const FormatInfo& info = kFormats[int(format_)];
  const bool floats = info.rows == RowType::kFloats, scaled = matrix.dtype != info.name;
  const int heads = matrix.interleaved_heads;
  require(matrix.offset >= 0 && matrix.offset < kMaxOffset, "a matrix has a bad offset");
  require(floats || matrix.inputs % info.block_size == 0, "a matrix's rows are not whole blocks");
  require(heads == 0 || (heads > 0 && heads % 2 == 0 && matrix.outputs % heads == 0),
          "a matrix is not made of whole heads");
  const auto is_row = [&](int row) { return row >= 0 && row < matrix.outputs; };
  require(matrix.order.empty() || (matrix.order.size() == size_t(matrix.outputs) && heads == 0 &&
                                   std::ranges::all_of(matrix.order, is_row)),
          "a matrix's order does not list its rows");
  const bool takes_scales = scaled || format_ == Format::kNvfp4;
  require((matrix.scales ? takes_scales : matrix.dtype != "MXFP4_SPLIT") &&
              !(matrix.transposed && (scaled || !floats)),
          "a matrix has scales or an order that its type cannot have");
  row_bytes_ = bytes_of_row(format_, matrix.inputs);
  stored_row_bytes_ = bytes_of_stored_row(matrix);
  if (matrix.scales) read_scales(*matrix.scales);
  if (matrix.transposed) {
    transposed_.resize(matrix.outputs * row_bytes_);
    read_at(file_, matrix.offset, transposed_.size(), transposed_.data());
  }
}

MatrixReader::File MatrixReader::open(const std::string& path) const {
  File file(std::fopen(path.c_str(), "rbe"), std::fclose);
  if (!file) fail(std::strerror(errno));
  return file;
}

void MatrixReader::fail(const std::string& cause) const {
  throw std::invalid_argument("cannot read " + matrix_.name + " from " + matrix_.path + ": " +
                              cause);
}

void MatrixReader::fail_as_damaged() const {
  fail("it holds NaN or infinity, so the checkpoint is damaged");
}

void MatrixReader::read_at(const File& file, int64_t offset, size_t bytes, uint8_t* out) const {
  for (size_t done = 0; done < bytes;) {
    const ssize_t count = pread(fileno(file.get()), out + done, bytes - done, offset + done);
    if (count == 0) fail("the file is cut short");
    if (count < 0 && errno != EINTR) fail(std::strerror(errno));
    if (count > 0) done += count;
  }
}

void MatrixReader::read_scales(const StoredScales& scales) {
  require(format_ != Format::kMxfp4 ||
              (scales.dtype == "E8M0" && scales.rows == 1 && scales.columns == kUnitSize),
          "MXFP4 needs an E8M0 scale for each 32 weights");
  scales_.resize(table_bytes(matrix_));
  read_at(open(scales.path), scales.offset, scales_.size(), scales_.data());
  if (format_ != Format::kNvfp4) return;
  require(scales_.size() == scale_bytes(scales), "NVFP4 takes one scale for a matrix");
  factor_ = read_scale(scales, scales_.data());
}

void MatrixReader::read_stored_rows(int first, int count, uint8_t* out) const {
  read_at(file_, matrix_.offset + first * stored_row_bytes_, count * stored_row_bytes_, out);
}

void MatrixReader::apply_scales(int row, const uint8_t* stored, uint8_t* out) const {
  const int inputs = matrix_.inputs;
  if (!matrix_.scales) {
    for (int k = 0; k < inputs; ++k) std::memcpy(out + 4 * k, &kE4m3[stored[k]], 4);
    return;
  }
  const StoredScales& scales = *matrix_.scales;
  const size_t size = scale_bytes(scales);
  const uint8_t* scale = &scales_[row / scales.rows * size * divide_up(inputs, scales.columns)];
  for (int first = 0; first < inputs; first += scales.columns, scale += size) {
    if (format_ == Format::kMxfp4) {
      *out++ = *scale;
      reorder_nibbles(stored + first / 2, out);
      out += kUnitSize / 2;
    } else {
      const float factor = read_scale(scales, scale);
      for (int k = first; k < std::min(inputs, first + scales.columns); ++k) {
        const float value = kE4m3[stored[k]] * factor;
        std::memcpy(out + 4 * k, &value, 4);
      }
    }
  }
}

// `count` stored rows, `step` apart. Those that need more work are first read to `spare`.
void MatrixReader::read_run(int first, int step, int count, uint8_t* out, uint8_t* spare) const {
  if (matrix_.transposed) {
    const auto gather = format_ == Format::kF32 ? gather_columns<4> : gather_columns<2>;
    return gather(transposed_.data(), matrix_, first, step, count, out);
  }
  const bool is_converted = row_bytes_ != stored_row_bytes_;
  if (step == 1 && !is_converted) return read_stored_rows(first, count, out);
  read_stored_rows(first, step * (count - 1) + 1, spare);
  for (int i = 0; i < count; ++i, spare += step * stored_row_bytes_, out += row_bytes_) {
    if (is_converted) {
      apply_scales(first + i * step, spare, out);
    } else {
      std::memcpy(out, spare, row_bytes_);
    }
  }
}

const uint8_t* MatrixReader::read_rows(int first, int count, std::vector<uint8_t>& scratch) const {
  const size_t bytes = count * row_bytes_;
  if (scratch.size() < 3 * bytes) scratch.resize(3 * bytes);
  uint8_t *out = scratch.data(), *spare = out + bytes;
  if (const int half = matrix_.interleaved_heads / 2) {
    // The outputs of half a head are every second stored row.
    for (int done = 0, run; done < count; done += run) {
      const int row = first + done, place = row % half;
      run = std::min(count - done, half - place);
      read_run(row - row % (2 * half) + 2 * place + row / half % 2, 2, run, out + done * row_bytes_,
               spare);
    }
  } else if (!matrix_.order.empty()) {
    for (int i = 0; i < count; ++i) {
      read_run(matrix_.order[first + i], 1, 1, out + i * row_bytes_, spare);
    }
  } else {
    read_run(first, 1, count, out, spare);
  }
  if (kFormats[int(format_)].rows == RowType::kFloats && !all_finite(format_, out, bytes)) {
    fail_as_damaged();
  }
  return out;
}

}  // namespace tokenmill

#include "source_file.h"

#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <stdexcept>

namespace tokenmill {
namespace {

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

template <size_t kBytes>
void gather_columns(const uint8_t* matrix, const Source& source, int first, int count,
                    uint8_t* out) {
  for (size_t k = 0; k < size_t(source.inputs); ++k) {
    for (size_t i = 0; i < size_t(count); ++i) {
      std::memcpy(out + (i * source.inputs + k) * kBytes,
                  matrix + (k * source.outputs + first + i) * kBytes, kBytes);
    }
  }
}

}  // namespace

SourceFile::SourceFile(const Source& source)
    : source_(source),
      element_bytes_(source.format == Format::kF32 ? 4 : 2),
      file_(std::fopen(source.path.c_str(), "rbe"), std::fclose) {
  if (!file_) fail(std::strerror(errno));
  if (source.transposed) {
    transposed_.resize(source.outputs * row_bytes());
    read_at(0, transposed_.size(), transposed_.data());
  }
}

void SourceFile::fail(const std::string& cause) const {
  throw std::invalid_argument("cannot read " + source_.name + " from " + source_.path + ": " +
                              cause);
}

void SourceFile::read_at(int64_t offset, size_t bytes, uint8_t* out) const {
  for (size_t done = 0; done < bytes;) {
    const ssize_t count =
        pread(fileno(file_.get()), out + done, bytes - done, source_.offset + offset + done);
    if (count == 0) fail("the file is cut short");
    if (count < 0 && errno != EINTR) fail(std::strerror(errno));
    if (count > 0) done += count;
  }
}

void SourceFile::read_rows(int first, int count, uint8_t* out) const {
  const size_t bytes = count * row_bytes();
  if (source_.transposed) {
    (element_bytes_ == 4 ? gather_columns<4> : gather_columns<2>)(transposed_.data(), source_,
                                                                  first, count, out);
  } else {
    read_at(first * row_bytes(), bytes, out);
  }
  const bool finite =
      source_.format == Format::kF32
          ? all_finite<uint32_t>(out, bytes, 0x7f800000)
          : all_finite<uint16_t>(out, bytes, source_.format == Format::kF16 ? 0x7c00 : 0x7f80);
  if (!finite) fail("it holds NaN or infinity, so the checkpoint is damaged");
}

}  // namespace tokenmill

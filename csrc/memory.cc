#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>

#include "check.h"

namespace tokenmill {

Mapping::Mapping(size_t bytes) : size_(std::max<size_t>(bytes, 1)) {
  data_ = mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
               -1, 0);
  if (data_ == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(data_, size_, MADV_HUGEPAGE);
#endif
}

Mapping& Mapping::operator=(Mapping&& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
  return *this;
}

Mapping::~Mapping() {
  if (data_) munmap(data_, size_);
}

uint8_t* Arena::allocate(size_t bytes) {
  constexpr size_t kRegionBytes = size_t{256} << 20;
  bytes = round_up(bytes, 64);
  if (regions_.empty() || used_ + bytes > regions_.back().size()) {
    regions_.emplace_back(std::max(bytes, kRegionBytes));
    used_ = 0;
  }
  total_ += bytes;
  return regions_.back().data() + std::exchange(used_, used_ + bytes);
}

}  // namespace tokenmill

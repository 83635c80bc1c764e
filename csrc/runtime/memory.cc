#include "runtime/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <new>

#include "runtime/check.h"

namespace tokenmill {

namespace {

#ifdef TOKENMILL_SANITISED
// The sanitiser guards only the heap, so under it every piece is an allocation of its own.
constexpr size_t kRegionBytes = 0;

void* map(size_t bytes) { return std::memset(operator new(bytes, std::align_val_t{64}), 0, bytes); }
void unmap(void* data, size_t) { operator delete(data, std::align_val_t{64}); }
#else
constexpr size_t kRegionBytes = size_t{256} << 20;

void* map(size_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
  return data;
}
void unmap(void* data, size_t bytes) { munmap(data, bytes); }
#endif

}  // namespace

Mapping::Mapping(size_t bytes) : data_(bytes ? map(bytes) : nullptr), size_(bytes) {}

Mapping& Mapping::operator=(Mapping&& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
  return *this;
}

Mapping::~Mapping() {
  if (data_) unmap(data_, size_);
}

uint8_t* Arena::allocate(size_t bytes) {
  bytes = round_up(bytes, 64);
  if (regions_.empty() || used_ + bytes > regions_.back().size()) {
    regions_.emplace_back(std::max(bytes, kRegionBytes));
    used_ = 0;
  }
  return regions_.back().data() + std::exchange(used_, used_ + bytes);
}

}  // namespace tokenmill

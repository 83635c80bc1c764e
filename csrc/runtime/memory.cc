#include "runtime/memory.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <new>

#include "runtime/check.h"

namespace tokenmill {

namespace {

std::atomic<uint64_t> interleaved_nodes{0};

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
#ifdef SYS_mbind
  constexpr int kInterleave = 3;
  if (const uint64_t nodes = interleaved_nodes)
    syscall(SYS_mbind, data, bytes, kInterleave, &nodes, 65, 0);
#endif
  return data;
}
void unmap(void* data, size_t bytes) { munmap(data, bytes); }
#endif

}  // namespace

void interleave_memory(const std::vector<int>& nodes) {
  int policy = 0;
#ifdef SYS_get_mempolicy
  syscall(SYS_get_mempolicy, &policy, nullptr, 0, nullptr, 0);
#endif
  uint64_t mask = 0;
  for (const int node : nodes) mask |= node >= 0 && node < 64 ? uint64_t{1} << node : 0;
  interleaved_nodes = policy ? 0 : mask;
}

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
    // Regions start small, because a limit on memory may count what is mapped and never touched.
    const size_t usual = kRegionBytes >> (4 - std::min<size_t>(regions_.size(), 4));
    regions_.emplace_back(std::max(bytes, usual));
    used_ = 0;
  }
  return regions_.back().data() + std::exchange(used_, used_ + bytes);
}

}  // namespace tokenmill

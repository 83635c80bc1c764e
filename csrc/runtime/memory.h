// Zeroed memory that costs nothing until it is touched.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace tokenmill {

// Spreads the pages of later mappings over these NUMA nodes, so that every node's memory channels
// serve every matmul. With no nodes, or under a policy that the user set, the system places them.
void interleave_memory(const std::vector<int>& nodes);

// An anonymous mapping, on huge pages where it is large and the system offers them.
class Mapping {
 public:
  Mapping() = default;
  explicit Mapping(size_t bytes);
  Mapping(Mapping&& other) noexcept { *this = std::move(other); }
  Mapping& operator=(Mapping&& other) noexcept;
  ~Mapping();

  // Makes it at least this large. If it grows, what it held is lost.
  void reserve(size_t bytes) {
    if (size_ < bytes) *this = Mapping(2 * bytes);
  }

  template <class T = uint8_t>
  T* data() const {
    return static_cast<T*>(data_);
  }
  size_t size() const { return size_; }

 private:
  void* data_ = nullptr;
  size_t size_ = 0;
};

// Lays pieces end to end, so that none wastes the rest of a huge page and reading ahead runs on
// from one matrix into the next.
class Arena {
 public:
  uint8_t* allocate(size_t bytes);

 private:
  std::vector<Mapping> regions_;
  size_t used_ = 0;
};

}  // namespace tokenmill

#pragma once

#include "base/numbers.h"

namespace tokenfeed {

/// Uninitialised bytes. A large allocation gets huge pages where the kernel allows, which makes
/// random access several times as fast.
class Memory {
 public:
  explicit Memory(u64 size);
  ~Memory();
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;

  std::byte* data() { return data_; }
  const std::byte* data() const { return data_; }
  u64 size() const { return size_; }

 private:
  u64 size_;
  std::byte* data_;
  void* mapped_ = nullptr;  ///< The mapping that holds `data_`, or null if it is on the heap.
};

}  // namespace tokenfeed

#pragma once

#include <memory>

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

/// At least `size` bytes for an excerpt. Fresh memory takes longer to fault in than the copy
/// takes, so up to 64 MiB of freed ones are kept for the next, for as long as any is still in use.
std::shared_ptr<Memory> recycled_memory(u64 size);

}  // namespace tokenfeed

#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "base/fork.h"
#include "base/numbers.h"

namespace tokenfeed {

/// Recycles buffers of one size. Fresh memory takes a page fault every 4 KiB, which costs more than
/// filling it, so a buffer comes back here when its owner frees it. Each buffer keeps the pool
/// alive, so it may outlive the loader.
class BufferPool : public std::enable_shared_from_this<BufferPool> {
 public:
  struct Return {
    std::shared_ptr<BufferPool> pool;  ///< Null for memory that was only lent to us.
    void operator()(std::byte* buffer) const;
  };

  using Buffer = std::unique_ptr<std::byte, Return>;

  BufferPool(u64 buffer_bytes, u64 most_kept);
  ~BufferPool() { close(); }

  /// The buffer that came back last, as it may still be in the CPU's cache.
  Buffer take();

  /// Frees the idle buffers. Any buffer that comes back later is freed too, instead of being kept.
  void close();

 private:
  u64 buffer_bytes_;
  ProcessMark process_;
  std::mutex mutex_;
  u64 most_kept_;
  std::vector<std::byte*> idle_;
};

}  // namespace tokenfeed

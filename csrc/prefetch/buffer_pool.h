#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "base/fork.h"
#include "base/numbers.h"

namespace tokenfeed {

/// Buffers of one size. Fresh memory costs a page fault every 4 KiB, more than filling it does, so
/// buffers come back here when their owner lets go. A buffer may outlive everything else.
class BufferPool : public std::enable_shared_from_this<BufferPool> {
 public:
  struct Return {
    std::shared_ptr<BufferPool> pool;  ///< Null for memory that was only lent to us.
    void operator()(std::byte* buffer) const;
  };

  using Buffer = std::unique_ptr<std::byte, Return>;

  BufferPool(u64 buffer_bytes, u64 most_kept);
  ~BufferPool() { close(); }

  Buffer take();

  /// Frees the idle buffers, and from now on each one that comes back.
  void close();

 private:
  u64 buffer_bytes_;
  ProcessMark process_;
  std::mutex mutex_;
  u64 most_kept_;
  std::vector<std::byte*> idle_;
};

}  // namespace tokenfeed

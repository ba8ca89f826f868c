#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "base/fork.h"
#include "base/numbers.h"

namespace tokenfeed {

/// Blocks of one size. Fresh memory costs a page fault every 4 KiB, more than filling it does, so
/// blocks come back here when their owner lets go. A block may outlive everything else.
class BlockPool : public std::enable_shared_from_this<BlockPool> {
 public:
  struct Return {
    std::shared_ptr<BlockPool> pool;  ///< Null for memory that was only lent to us.
    void operator()(std::byte* block) const;
  };

  using Block = std::unique_ptr<std::byte, Return>;

  BlockPool(u64 block_bytes, u64 most_kept);
  ~BlockPool() { close(); }

  Block take();

  /// Frees the idle blocks, and from now on each one that comes back.
  void close();

 private:
  u64 block_bytes_;
  ProcessMark process_;
  std::mutex mutex_;
  u64 most_kept_;
  std::vector<std::byte*> idle_;
};

}  // namespace tokenfeed

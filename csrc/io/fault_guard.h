#pragma once

#include <atomic>

#include "base/numbers.h"

// Reading a mapped page that has been cut off the file, or that the disk can't deliver, raises
// SIGBUS. Our handler puts zeros in the place of that mapping and marks it, so the read ends and
// its caller can throw. Every other SIGBUS goes to the handler that ours displaced.
namespace tokenfeed {

/// Half of Linux's default limit; malloc and CUDA need mappings too.
inline constexpr u64 kMaxMappings = 32768;

struct GuardedRange {
  std::atomic<bool> taken = false;
  std::atomic<bool> faulted = false;
  std::atomic<std::byte*> begin = nullptr;
  std::atomic<u64> size = 0;
};

/// Null if there are too many already.
GuardedRange* reserve_guard();
void release_guard(GuardedRange* range);

/// Installs the handler, unless it is in place. Others install theirs at any time, as faulthandler
/// and PyTorch's workers do, so this is called before each stretch of reading.
void keep_guard_installed();

}  // namespace tokenfeed

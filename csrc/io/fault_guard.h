#pragma once

#include <atomic>

#include "base/numbers.h"

// Turns a crash into an error. If a mapped file has been truncated, or the disk can't deliver a
// page, reading that page raises SIGBUS. Our handler then replaces the whole mapping with zeros and
// marks it as `faulted`. So the read runs to its end, and its caller sees the mark and throws. A
// SIGBUS that is not about one of our mappings goes to the handler that ours replaced.
namespace tokenfeed {

/// The most files that we map at once. It is half of Linux's default limit on a process's mappings,
/// as malloc and CUDA need mappings too.
inline constexpr u64 kMaxMappings = 32768;

/// The addresses of one mapping that the handler looks after.
struct GuardedRange {
  std::atomic<bool> taken = false;
  std::atomic<bool> faulted = false;
  std::atomic<std::byte*> begin = nullptr;
  std::atomic<u64> size = 0;
};

/// Whether any range has ever `faulted`. Asking this first spares readers a cache miss.
inline std::atomic<bool> has_any_faulted = false;

/// A free `GuardedRange`, or null if all `kMaxMappings` of them are taken.
GuardedRange* reserve_guard();
void release_guard(GuardedRange* range);

/// Installs our SIGBUS handler, unless it is the current one. Other code, such as faulthandler and
/// PyTorch's worker processes, may install its own at any time. So this is called before each
/// stretch of reading.
void keep_guard_installed();

}  // namespace tokenfeed

#pragma once

#include <sys/resource.h>

#include "base/numbers.h"

namespace tokenfeed {

/// Decides which of a series of scattered reads the kernel is told about beforehand.
///
/// With such hints the disk gets many requests at once, and a page fault doesn't read hundreds of
/// other pages too. But a hint costs as much as copying a row, and is wasted on a cached page. So
/// only the first few reads get one, until the disk is seen to be read. Then all the rest do.
class Hints {
 public:
  /// A shared file system may not count its reads, so unless `is_local`, all get a hint.
  Hints(u64 count, bool is_local) : count_(count), is_local_(is_local) {}

  /// Call it before read `next`, or before every few. It calls `hint(i)` for each read that is due.
  template <class Fn>
  void before(u64 next, Fn&& hint) {
    for (; hinted_ < std::min(count_, kProbes); ++hinted_) hint(hinted_);
    if (hinted_ == count_ || (is_local_ && blocks_read() == blocks_before_)) return;
    for (hinted_ = std::max(hinted_, next); hinted_ < count_; ++hinted_) hint(hinted_);
  }

 private:
  static constexpr u64 kProbes = 8;

  static long blocks_read() {
    rusage usage{};
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_inblock;
  }

  const u64 count_;
  const bool is_local_;
  const long blocks_before_ = blocks_read();
  u64 hinted_ = 0;
};

}  // namespace tokenfeed

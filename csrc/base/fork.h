#pragma once

#include <pthread.h>

#include "base/numbers.h"

namespace tokenfeed {

/// Remembers which process created it, so that its owner can tell when it is in a forked child. A
/// child has none of its parent's other threads, and any lock that they held stays locked for ever.
/// So the child must not touch what those threads shared.
class ProcessMark {
 public:
  /// Whether this process is a fork of the one that created the mark.
  bool is_inherited() const { return forks_at_creation_ != forks_; }

 private:
  // Goes up by one in each forked child, which has only one thread at that point, so it needs no
  // lock. Reading it is cheaper than calling getpid().
  static inline u64 forks_ = 0;
  static inline const int counts_forks_ = pthread_atfork(nullptr, nullptr, [] { ++forks_; });

  u64 forks_at_creation_ = forks_;
};

}  // namespace tokenfeed

#pragma once

#include "base/numbers.h"

namespace tokenfeed {

/// Remembers which process created it, so that its owner can tell when it is in a forked child. A
/// child has none of its parent's other threads, and any lock that they held stays locked for ever.
/// So the child must not touch what those threads shared.
class ProcessMark {
 public:
  ProcessMark();
  /// Whether this process is a fork of the one that created the mark.
  bool is_inherited() const;

 private:
  u64 forks_;
};

}  // namespace tokenfeed

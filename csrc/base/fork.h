#pragma once

#include "base/numbers.h"

namespace tokenfeed {

/// Remembers the process that made it. A forked child has none of its parent's threads, and may
/// find their locks held for ever, so it must leave alone whatever they shared.
class ProcessMark {
 public:
  ProcessMark();
  bool is_inherited() const;

 private:
  u64 forks_;
};

}  // namespace tokenfeed

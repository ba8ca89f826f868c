#pragma once

#include <sys/mman.h>

#include <vector>

#include "base/numbers.h"

namespace tokenfeed {

/// An empty vector with room for `count` numbers. A large one gets huge pages where the kernel
/// allows, as otherwise page faults take longer than filling it, and look-ups miss the TLB.
inline std::vector<u64> table_for(u64 count) {
  constexpr u64 kHugePage = 2 << 20;
  std::vector<u64> table;
  table.reserve(count);
  const auto start = reinterpret_cast<std::uintptr_t>(table.data());
  const u64 first = round_up(start, kHugePage), end = start + count * sizeof(u64);
  if (first + kHugePage <= end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
  return table;
}

}  // namespace tokenfeed

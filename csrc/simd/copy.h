#pragma once

#include <cstddef>
#include <span>

#include "base/numbers.h"

namespace tokenfeed {

struct Move {
  const std::byte* from;
  std::byte* to;
  u64 size;
};

/// A `memcpy` for each, but quicker where the sources are scattered and the copies are not used
/// soon.
void copy_for_later(std::span<const Move> moves);

}  // namespace tokenfeed

#pragma once

#include "formats/shard.h"

namespace tokenfeed {

/// A shard of which only `tokens` can be read, from a copy in memory. The tokens are read now, in
/// one call, and so are their loss weights. Their stored boundaries are read when they are first
/// needed, so `shard` must outlive the result.
Shard excerpt_of(const Shard& shard, Range tokens);

}  // namespace tokenfeed

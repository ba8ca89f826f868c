#pragma once

#include "formats/shard.h"

namespace tokenfeed {

/// What will be read of some tokens, besides their loss weights and preference pairs.
struct Reads {
  bool ids = true;
  bool boundaries = false;
};

/// A shard of which only `tokens` can be read. What `reads` names is copied into memory now, and so
/// are their weights and pairs. The rest is read from `shard`, which must outlive the result.
Shard excerpt_of(const Shard& shard, Range tokens, Reads reads);

}  // namespace tokenfeed

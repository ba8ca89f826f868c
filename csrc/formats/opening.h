#pragma once

#include <vector>

#include "formats/shard.h"

namespace tokenfeed {

/// Up to so many shards behind URLs are all opened at once.
inline constexpr u64 kFewShards = 16;

/// Opens and validates the shards. But every rank does that, so of many shards behind URLs, only
/// the first of each kind is read. The others are taken to be like it, which gives their tokens
/// from their sizes, and are validated at their first use.
std::vector<Shard> open_shards(const std::vector<ShardSource>& sources,
                               const ShardOptions& options);

}  // namespace tokenfeed

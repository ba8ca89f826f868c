#pragma once

#include <optional>

#include "io/file.h"

namespace tokenfeed {

/// Whether `tokenfeed index` made `index` from a shard with this one's size and sample, and for
/// this delimiter. For an index of a dolma shard, `table` is its .csv.gz, and `delimiter` is
/// absent.
///
/// Python checks most indexes when it finds them, in _formats/index.py. This is for the shards
/// behind URLs that are left unread until their first use.
bool index_fits(const Bytes& index, const File& shard, u64 num_tokens,
                const std::optional<Bytes>& table, std::optional<u64> delimiter);

}  // namespace tokenfeed

#pragma once

#include <memory>

#include "stream/row_source.h"

namespace tokenfeed {

struct EsmShape {
  u64 row_tokens;
  u64 world_size;
  bool exact;  ///< Give the original's batches exactly, even where it has defects.

  /// How many rows the original serves from a shard of `tokens` tokens. It serves at least one
  /// global batch, and moves to the next shard as soon as no more than one global batch remains.
  u64 rows_served_of(u64 tokens) const {
    const u64 batches = (tokens - (tokens > 0)) / (row_tokens * world_size);
    return std::max<u64>(batches, 1) * world_size;
  }
};

/// The rows of the ESM2 speedrun's DistributedDataLoader: the shards in order, for ever.
std::shared_ptr<RowSource> esm_plain_rows(const Corpus& corpus, const EsmShape& shape);

}  // namespace tokenfeed

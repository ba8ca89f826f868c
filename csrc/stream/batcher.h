#pragma once

#include <memory>
#include <optional>

#include "stream/row_source.h"

namespace tokenfeed {

/// How rows are grouped into global batches, and which rank's share of each is wanted.
struct Slicing {
  u64 batch_size = 1;  ///< Rows on each rank.
  u64 rank = 0;
  u64 world_size = 1;
  bool drop_last = false;
  u64 max_batches = kUnlimited;
  u64 max_rows = kUnlimited;  ///< In a global batch. Filler makes up for the rest.
};

struct BatchPlan {
  Rows rows;          ///< This rank's rows. Filler makes up for any that are missing.
  Rows other_ranks;   ///< The other ranks' rows, if the batcher was made `with_other_ranks`.
  Evidence evidence;  ///< The mapped files that were read to plan and fill the batch.
};

/// Cuts rows into global batches and keeps one rank's slice of each.
class Batcher {
 public:
  Batcher(std::shared_ptr<RowSource> source, const Slicing& slicing, bool with_other_ranks)
      : source_(std::move(source)), slicing_(slicing), with_other_ranks_(with_other_ranks) {
    if (slicing.max_batches == 1) source_->expect_one_batch();
  }

  std::optional<BatchPlan> next();

 private:
  std::shared_ptr<RowSource> source_;
  Slicing slicing_;
  bool with_other_ranks_;
  u64 planned_ = 0;
};

}  // namespace tokenfeed

#pragma once

#include <deque>
#include <memory>
#include <optional>

#include "stream/balancer.h"
#include "stream/row_source.h"

namespace tokenfeed {

/// The Loader's `balance`. The source of rows must be at the start of an update.
struct Balance {
  u64 steps;    ///< In one update.
  u64 skipped;  ///< How many batches of the first update are planned, but not wanted.
  Order order;
};

/// How rows are grouped into global batches, and which rank's share of each is wanted.
struct Slicing {
  u64 batch_size = 1;  ///< Rows on each rank.
  u64 rank = 0;
  u64 world_size = 1;
  bool drop_last = false;
  u64 max_batches = kUnlimited;  ///< Those that `balance` skips count too.
  u64 max_rows = kUnlimited;     ///< In a global batch. Filler makes up for the rest.
  std::optional<Balance> balance = {};
};

struct BatchPlan {
  Rows rows;          ///< This rank's rows. Filler makes up for any that are missing.
  Rows other_ranks;   ///< The other ranks' rows, if the batcher was made `with_other_ranks`.
  Evidence evidence;  ///< The mapped files that were read to plan and fill the batch.
};

/// Cuts rows into global batches and keeps one rank's slice of each.
class Batcher {
 public:
  Batcher(std::shared_ptr<RowSource> source, const Slicing& slicing, bool with_other_ranks);

  RowSource& source() { return *source_; }

  std::optional<BatchPlan> next();

 private:
  /// Moves past a global batch, and appends the share of one of `ranks` ranks to `out`. Returns
  /// false if there is no batch left.
  bool deal(u64 rank, u64 ranks, Rows& out, Rows* others);
  void plan_update();

  std::shared_ptr<RowSource> source_;
  Slicing slicing_;
  bool with_other_ranks_;
  u64 planned_ = 0;
  std::optional<Balancer> balancer_;
  Rows update_;                     ///< Kept only so that its memory is used again.
  std::deque<BatchPlan> balanced_;  ///< The current update's remaining batches.
};

}  // namespace tokenfeed

#pragma once

#include <deque>
#include <memory>
#include <optional>

#include "plan/order.h"
#include "stream/row_source.h"

namespace tokenfeed {

/// The Loader's `balance`. The source of rows must be at the start of an update.
struct Balance {
  u64 steps;    ///< In one update.
  u64 skipped;  ///< How many batches of the first update are planned, but not wanted.
  Order order;
  /// In order 2, among how many ranks the update is dealt, if not among today's. Each of its steps
  /// has the rows that it has on that many.
  u64 ranks = 0;
  bool by_length = false;  ///< With `trim`, a row costs as much as it is long.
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
  Rows rows;              ///< This rank's rows. Filler makes up for any that are missing.
  Rows other_ranks;       ///< The other ranks' rows, if the batcher was made `with_other_ranks`.
  double busy_share = 1;  ///< The share of the ranks that have any row.
};

/// Sorts the rows of an optimiser update by what their attention costs, so that the rows of each
/// step cost about the same. A state that was saved within an update depends on this order.
///
/// The result has the indices of the rows, from the costliest down. Rows of equal cost keep their
/// order.
std::vector<u64> sorted_by_cost(const Rows& rows, const std::vector<Corpus>& corpora,
                                const Balance& balance);

/// Cuts rows into global batches and keeps one rank's slice of each.
class Batcher {
 public:
  Batcher(std::shared_ptr<RowSource> source, const Slicing& slicing, bool with_other_ranks);

  RowSource& source() { return *source_; }

  std::optional<BatchPlan> next();

 private:
  /// The number of rows in the next global batch, which must then be dealt; or 0 at the end.
  u64 begin_step();
  Range own_places(u64 rows) const;
  BatchPlan empty_plan(u64 rows) const;

  void plan_update();
  /// Appends a global batch to `update_`, in the order of its places.
  void gather_all(u64 rows);
  /// Both fill `balanced_`. `sizes` has each step's rows, and `sorted` lists `update_` by cost.
  void deal_in_laps(const std::vector<u64>& sizes, const std::vector<u64>& sorted);
  void deal_within_ranks(const std::vector<u64>& sizes, std::vector<u64> sorted, Range ranks);
  void give(u64 row, bool is_own);

  std::shared_ptr<RowSource> source_;
  Slicing slicing_;
  bool with_other_ranks_;
  u64 planned_ = 0;
  std::vector<Corpus> corpora_;     ///< The source's, if there is a balance.
  Rows update_;                     ///< Kept only so that its memory is used again.
  std::deque<BatchPlan> balanced_;  ///< The current update's remaining batches.
};

}  // namespace tokenfeed

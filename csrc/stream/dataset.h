#pragma once

#include <memory>
#include <string>
#include <vector>

#include "plan/row_stream.h"
#include "plan/schedule.h"
#include "stream/row_source.h"
#include "stream/source.h"

namespace tokenfeed {

/// The rows of a Loader, from one or more corpora: an epoch at a time, or as an endless stream. It
/// has no position of its own, and any thread may use it.
class Dataset : public std::enable_shared_from_this<Dataset> {
 public:
  Dataset(std::vector<Source> sources, const Order& order, bool endless);

  /// The same corpora under other weights. The rows that either dataset counts are known to both.
  /// If the schedule is periodic, each weight is the source's `count_rows`: a finite blend.
  std::shared_ptr<Dataset> reweighted(const Schedule& schedule) const;

  /// The rows in one epoch of a source.
  u64 count_rows(u64 source) const;

  /// The place `count` rows further on. Unless the dataset is endless, it stops at the epoch's end.
  Place advance(Place place, u64 count) const;

  /// The place that has `rows` rows before it, and lies between `first` and `last`. If going far
  /// takes a pass over the data, each cursor is found from whichever of those two is nearer.
  Place between(const Place& first, const Place& last, u64 rows) const;

  /// Whether some source's files may stall; see `File::may_stall`.
  bool may_stall() const;
  /// The same for `advance` and `between`, which read files only to count the rows of windows.
  bool moving_may_stall() const { return order_.has_windows() && may_stall(); }

  /// About how many bytes of blocks one of `ranks` ranks copies into memory for one round.
  u64 bytes_held(const Place& place, u64 ranks) const;

  std::shared_ptr<RowSource> rows_from(Place place) const;

  /// Frees the blocks that the last run has left for the next; see `Shelf`.
  void free_blocks() const;

  Tally audit(u64 source) const;

  /// A description of a document that was truncated or dropped, once one has been planned.
  std::optional<std::string> first_loss() const;

 private:
  class EpochRows;
  class MixedRows;

  Dataset(std::vector<Source> sources, const Order& order, bool endless, const Schedule& schedule,
          const Dataset* counted);

  /// Whether this is one corpus, an epoch at a time. Then no schedule says where the epoch ends.
  bool is_lone() const { return !endless_ && schedule_.period() == kUnlimited; }
  /// The row at which a dataset that is not lone ends.
  u64 end_row() const { return endless_ ? kUnlimited : schedule_.period(); }

  void skip_across_epochs(u64 source, RowStream& stream, Cursor& cursor, u64 count) const;

  std::vector<Source> sources_;
  Order order_;
  /// One for each source. A stream is for one thread, so rows are only ever read from clones of
  /// these.
  std::vector<std::unique_ptr<const RowStream>> streams_;
  Schedule schedule_;
  std::vector<u64> lanes_;  ///< The most that each source may have, in order 2.
  bool endless_;
};

}  // namespace tokenfeed

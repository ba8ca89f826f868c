#pragma once

#include <memory>
#include <string>
#include <vector>

#include "plan/row_stream.h"
#include "plan/schedule.h"
#include "stream/row_source.h"

namespace tokenfeed {

struct Source {
  std::string name;
  Corpus corpus;
  u64 weight;
};

/// A place in a dataset's rows.
struct Place {
  u64 rows = 0;                 ///< How many lie before it, in its epoch or in the endless stream.
  std::vector<Cursor> cursors;  ///< By source.
};

/// The rows of a Loader: one corpus an epoch at a time, or any number of them without end. It has
/// no position of its own, and any thread may use it.
class Dataset : public std::enable_shared_from_this<Dataset> {
 public:
  Dataset(std::vector<Source> sources, const Order& order, bool endless);

  /// `count` rows further on, or the end of the epoch if that comes first.
  Place advance(Place place, u64 count) const;

  std::shared_ptr<RowSource> rows_from(Place place) const;

  Tally audit(u64 source) const { return streams_.at(source)->clone()->audit(); }

  /// A description of a document that was truncated or dropped, once one has been planned.
  std::optional<std::string> first_loss() const;

 private:
  class EpochRows;
  class EndlessRows;

  void skip_across_epochs(u64 source, RowStream& stream, Cursor& cursor, u64 count) const;
  std::vector<Corpus> corpora() const;

  std::vector<Source> sources_;
  std::vector<std::unique_ptr<const RowStream>> streams_;  ///< Only ever cloned.
  Schedule schedule_;
  bool endless_;
};

}  // namespace tokenfeed

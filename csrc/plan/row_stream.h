#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/rows.h"
#include "corpus/corpus.h"
#include "plan/order.h"
#include "plan/window.h"

namespace tokenfeed {

/// A place in one corpus's rows. The last two members follow from the first two, but only by a pass
/// over the data, which they save. Having passed a window's or an epoch's last row, a cursor stays
/// at that end; so every way of getting to a row gives the same cursor.
struct Cursor {
  u64 epoch = 0;
  u64 row = 0;
  u64 window = 0;  ///< How many of the epoch's windows lie behind it.
  u64 window_row = 0;
};

/// The rows of one corpus, epoch by epoch: a pure function of the data, the order and a name. For
/// one thread; each other thread uses its own clone.
class RowStream {
 public:
  virtual ~RowStream() = default;

  /// Shares what this stream has learnt about the data, and keeps at most `piece_budget` pieces.
  virtual std::unique_ptr<RowStream> clone(u64 piece_budget = kUnlimited) const = 0;

  /// Moves past up to `count` rows of the cursor's epoch, and returns how many there were.
  virtual u64 skip(Cursor& cursor, u64 count) = 0;

  /// Appends the row that the cursor has just moved past.
  virtual void append_last(const Cursor& cursor, i32 source, Rows& out) = 0;

  virtual Tally audit() = 0;

  /// A description of the first document that any clone has truncated or dropped.
  virtual std::optional<std::string> first_loss() const { return std::nullopt; }
};

std::unique_ptr<RowStream> concat_stream(const Corpus& corpus, const Order& order,
                                         std::string_view name);

/// For the packings that keep documents whole.
std::unique_ptr<RowStream> packed_stream(const Corpus& corpus, const Order& order,
                                         std::string_view name);

}  // namespace tokenfeed

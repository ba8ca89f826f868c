#pragma once

#include <memory>
#include <optional>
#include <stdexcept>
#include <string>

#include "base/rows.h"
#include "corpus/corpus.h"
#include "plan/cursor.h"
#include "plan/order.h"

namespace tokenfeed {

/// Counts for an epoch or a part of one: its rows, the tokens in them, and the tokens left out.
struct Tally {
  u64 rows = 0;
  u64 tokens = 0;
  u64 truncated_tokens = 0;
  u64 dropped_tokens = 0;
  u64 cuts = 0;  ///< For the dense packing: the cuts beyond those that documents' lengths require.
  u64 excluded_tokens = 0;  ///< Those of `tokens` that become padding. Only an audit counts them.
};

/// The rows of one corpus, epoch by epoch. They depend only on the data, the `Order` and the
/// source's name. A stream is for one thread; each other thread uses its own clone.
class RowStream {
 public:
  virtual ~RowStream() = default;

  /// A stream of the same rows. It shares this one's row counts of windows, and holds at most
  /// `piece_budget` planned pieces at a time.
  virtual std::unique_ptr<RowStream> clone(u64 piece_budget = kUnlimited) const = 0;

  /// Moves past up to `count` rows of the cursor's epoch, and returns how many there were.
  virtual u64 skip(Cursor& cursor, u64 count) = 0;

  /// The cursor after the first `row` rows of `later`'s epoch, found by going back from `later`.
  /// `row` is above zero, and at most `later.row`. Only a stream with windows has this and
  /// `end_of`, as the others can skip forwards by any distance at once.
  virtual Cursor rewind(Cursor /*later*/, u64 /*row*/) { throw std::logic_error("no windows"); }

  /// A cursor at the end of an epoch of `rows` rows, from which to `rewind`.
  virtual Cursor end_of(u64 /*epoch*/, u64 /*rows*/) { throw std::logic_error("no windows"); }

  /// Frees what `skip` has planned beyond the piece budget.
  virtual void trim() {}

  /// Appends the row that the cursor has just moved past.
  virtual void append_last(const Cursor& cursor, i32 source, Rows& out) = 0;

  /// Counts the rows and tokens of a whole epoch.
  virtual Tally audit() = 0;

  /// A description of the first document that any clone has truncated or dropped.
  virtual std::optional<std::string> first_loss() const { return std::nullopt; }
};

}  // namespace tokenfeed

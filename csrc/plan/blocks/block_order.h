#pragma once

#include <string_view>
#include <vector>

#include "plan/blocks/rounds.h"
#include "plan/permutation.h"
#include "plan/rotation.h"

namespace tokenfeed {

/// Consecutive rows of one round that form a rectangle: in each of `passes` passes, a row of each
/// of `lanes`. There are several passes only if the stripe has the round's whole width.
struct Stripe {
  Cursor before;  ///< The cursor just before its first row, already in its round.
  Range lanes;
  u64 passes;

  u64 size() const { return lanes.size() * passes; }
};

/// Which of a block's rows each pass takes.
class PassOrder {
 public:
  /// The block's last row is the only one that can be short. It comes in `last_rows_pass`, which is
  /// chosen apart from the others, so that tokens can be counted without going through the passes.
  PassOrder(u64 rows, Key key, u64 last_rows_pass)
      : others_(rows - 1, key.with(0)), last_row_(rows - 1), last_rows_pass_(last_rows_pass) {}

  u64 operator()(u64 pass) const {
    return pass == last_rows_pass_ ? last_row_ : others_(pass - (pass > last_rows_pass_));
  }

 private:
  Permutation others_;
  u64 last_row_;
  u64 last_rows_pass_;
};

/// Order 2 for one source: which block each lane has in each round, and the order of the block's
/// rows. It needs only the source's size, so nothing here reads a file.
class BlockOrder {
 public:
  BlockOrder(u64 num_tokens, const Order& order, std::string_view name, u64 most_lanes);

  u64 seq_len() const { return seq_len_; }

  /// The rounds of the cursor's epoch.
  Rounds rounds_at(const Cursor& cursor) const;

  /// As `RowStream::skip`.
  u64 skip(Cursor& cursor, u64 count) const;

  /// Moves past as many of the next `count` rows as make one stripe, which is at least one. At the
  /// end of an epoch, that is in the next.
  Stripe next_stripe(Cursor& cursor, u64 count) const;

  /// For each lane, the stretch that it reads in the cursor's round.
  std::vector<u32> stretches_at(const Cursor& cursor) const;
  /// The block that a stretch gives to the cursor's round, and the order of that block's rows.
  Range block_at(const Cursor& cursor, u64 stretch) const;
  PassOrder passes_at(const Cursor& cursor, u64 stretch) const;

  /// Calls `fn(piece)` for the pieces of the source that some tokens of a block stand for. The
  /// cursor has moved past a row of that block's epoch.
  template <class Fn>
  void for_each_piece(const Cursor& cursor, Range tokens, Fn&& fn) const {
    rotation_.for_each_piece(tokens, cursor.epoch, cursor.grid.seq_len, fn);
  }

  /// How many tokens of its epoch lie before the cursor, with those that were passed over.
  u64 tokens_before(const Cursor& cursor) const;

 private:
  Key passes_key(const Cursor& cursor, u64 stretch) const;
  u64 last_rows_pass(const Cursor& cursor, u64 stretch, u64 rows) const;

  u64 num_tokens_;
  u64 seq_len_;
  bool shuffle_;
  Grid fresh_grid_;
  Key blocks_key_;
  Key lanes_key_;
  Key passes_key_;
  Rotation rotation_;
};

/// What becomes of a source when a run goes on at another seq_len.
struct Relength {
  Cursor cursor;       ///< At the start of the next round, if one was open.
  u64 skipped_tokens;  ///< What was left of the open round.
  u64 padding;         ///< In the rest of the epoch.
};

/// `cursor` was reached under `order`. Throws if the epoch's blocks are too small for `seq_len`.
Relength relength(u64 num_tokens, const Order& order, std::string_view name, const Cursor& cursor,
                  u64 seq_len);

}  // namespace tokenfeed

#pragma once

#include <array>

#include "plan/cursor.h"
#include "plan/order.h"

namespace tokenfeed {

/// The grid on which an epoch of a source starts. The source may have up to `most_lanes` lanes.
Grid grid_for(u64 num_tokens, const Order& order, u64 most_lanes);

/// The sizes of one epoch's blocks and rounds in order 2, which need neither randomness nor data.
///
/// A source of 22 rows, on a grid of 2 lanes and blocks of 4 rows, is cut like this:
///
///     stretch 0                   stretch 1
///     | 0-3  | 4-7  | 8-10 |      | 11-14 | 15-18 | 19-21 |
///       block  block  tail          block   block   tail
///
/// A round has one block of each stretch, and the tails make the last round. A round is read in
/// passes, each of which takes a row of every lane that has one left.
class Rounds {
 public:
  /// Where a row lies in its round.
  struct Turn {
    u64 lane;
    u64 pass;
    u64 width;        ///< How many lanes this pass takes a row from.
    u64 passes_left;  ///< How many passes have this width, from this one on.
  };

  /// The blocks are cut into rows of `seq_len`, which may differ from the grid's.
  Rounds(u64 num_tokens, const Grid& grid, u64 seq_len);

  u64 size() const { return full_blocks_ + 1; }
  u64 lanes() const { return grid_.lanes; }
  bool is_last(u64 round) const { return round == full_blocks_; }

  /// The tokens of a stretch's block number `index`. Its last block is its tail.
  Range block(u64 stretch, u64 index) const;
  u64 rows_of(Range block) const { return ceil_div(block.size(), seq_len_); }

  /// The rows of all earlier rounds. `round` may also be `size()`.
  u64 rows_before(u64 round) const;
  /// The round that holds a row of the epoch.
  u64 round_of(u64 row) const { return std::min(row / (lanes() * full_rows_), full_blocks_); }

  /// `row` counts from the start of the round.
  Turn turn(u64 round, u64 row) const;

 private:
  /// So many of a round's blocks have so many rows.
  struct Length {
    u64 rows;
    u64 blocks;
    auto operator<=>(const Length&) const = default;
  };
  using Lengths = std::array<Length, 3>;

  u64 num_tokens_;
  Grid grid_;
  u64 seq_len_;
  u64 grid_rows_;    ///< The source's rows at the grid's seq_len.
  u64 full_blocks_;  ///< In each stretch, before its tail.
  u64 full_rows_;    ///< The rows that a full block is cut into.
  Lengths tails_;    ///< Shortest first.
};

}  // namespace tokenfeed

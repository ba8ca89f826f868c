#pragma once

#include "base/numbers.h"

namespace tokenfeed {

/// How order 2 cuts a source into blocks. It is chosen when an epoch's first row is taken, and
/// lasts for that epoch, so that new settings never reorder an epoch under way.
struct Grid {
  u64 seq_len = 0;     ///< The length of the rows in which `block_rows` is counted.
  u64 lanes = 0;       ///< A power of two; or 0 if there is no grid.
  u64 block_rows = 0;  ///< In a full block.

  bool operator==(const Grid&) const = default;
};

/// How far one source has been read. Each order reads an epoch as a series of groups of rows: order
/// 1 has windows, and order 2 rounds. `group` and `group_row` follow from `epoch` and `row`, but
/// working them out can take a pass over the data, so they are kept too.
///
/// After a group's last row, the cursor stays at the end of that group, and does not move to row 0
/// of the next. The same goes for an epoch. So every way of getting to a row gives the same cursor.
struct Cursor {
  u64 epoch = 0;
  u64 row = 0;
  u64 group = 0;      ///< How many of the epoch's groups come before the current one.
  u64 group_row = 0;  ///< How many rows of the current group have been passed.
  Grid grid = {};
};

}  // namespace tokenfeed

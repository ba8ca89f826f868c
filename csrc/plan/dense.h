#pragma once

#include "plan/packers.h"

namespace tokenfeed {

/// Packs pieces into rows that are all exactly full, but for the last, and cuts few of them.
///
/// 1. A row starts with the longest piece left.
/// 2. One piece of exactly the room left closes it; or else two do, as even as possible.
/// 3. If there are none, it gets the longest piece that fits, and goes back to step 2.
/// 4. If none fits, the longest piece is cut. Its head closes the row, and its tail is a piece.
///
/// Pieces of equal length are used in the order given, except that a tail goes before them.
Packed pack_dense(std::vector<Piece> pieces, u64 seq_len);

}  // namespace tokenfeed

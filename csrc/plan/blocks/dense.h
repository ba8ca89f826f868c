#pragma once

#include "base/rows.h"
#include "plan/packed.h"

namespace tokenfeed {

/// Packs pieces into rows that are all exactly full, but for the last, and cuts few of them. No
/// piece may be empty or longer than `seq_len`.
///
/// 1. A row starts with the longest piece left.
/// 2. One piece of exactly the room left closes it. Or else two do, as even as possible. Or else
///    three do: the longest for which that works, and then two as before.
/// 3. If there are none, but the longest piece fits, the row gets that and goes back to step 2.
/// 4. Otherwise a piece is cut, and its head closes the row. If possible it is one whose tail fills
///    a row together with the longest piece, or the next longest and so on. If not, the longest.
///
/// Step 3 takes no shorter piece, as the row would still need a cut, and short pieces close others.
///
/// Pieces of equal length are used in the order given, except that a tail goes before them.
Packed<Piece> pack_dense(std::vector<Piece> pieces, u64 seq_len);

}  // namespace tokenfeed

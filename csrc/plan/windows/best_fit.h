#pragma once

#include "plan/packed.h"

namespace tokenfeed {

/// Best-fit-decreasing: longest piece first, each into the fullest row that has room for it. Takes
/// time linear in the number of pieces plus `seq_len`. Lengths are first rounded up to a
/// `multiple`.
Packed pack_best_fit(std::vector<Piece> pieces, u64 seq_len, u64 multiple);

}  // namespace tokenfeed

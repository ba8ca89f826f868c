#pragma once

#include "plan/order.h"
#include "plan/packed.h"

namespace tokenfeed {

/// Groups whole pieces into rows. No piece may be empty or longer than `seq_len`. Each takes room
/// for its length rounded up to a `multiple`.
Packed pack(Packing packing, std::vector<Piece> pieces, u64 seq_len, u64 multiple);

}  // namespace tokenfeed

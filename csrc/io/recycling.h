#pragma once

#include <memory>

#include "io/memory.h"

namespace tokenfeed {

/// At least `size` bytes for a copy of a block. Fresh memory takes longer to fault in than the copy
/// takes, so up to 64 MiB of freed ones are kept for the next, for as long as any is still in use.
std::shared_ptr<Memory> recycled_memory(u64 size);

}  // namespace tokenfeed

#pragma once

#include <vector>

#include "base/numbers.h"

namespace tokenfeed {

/// What Python's `random.Random(seed).shuffle(items)` does.
void python_shuffle(std::vector<u64>& items, u64 seed);

}  // namespace tokenfeed

#pragma once

#include "fill/expand.h"

namespace tokenfeed {

/// Queues the expansion on a cudaStream_t of the current device. Returns null, or why it failed.
const char* launch_expansion(const Expander& expander, void* stream);

}  // namespace tokenfeed

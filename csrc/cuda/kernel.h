#pragma once

#include "fill/expand.h"

namespace tokenfeed {

/// Queues the kernel on `stream`, a cudaStream_t of the current device. Returns null on success,
/// and otherwise CUDA's error message.
const char* launch_expansion(const Expander& expander, void* stream);

}  // namespace tokenfeed

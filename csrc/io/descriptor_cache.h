#pragma once

#include <memory>

#include "io/descriptor.h"

// Keeps the most recently used descriptors open, each under the address of its `owner`. The whole
// process shares the cache, which stays well within the limit on open files.
namespace tokenfeed {

/// Null if the owner has none in the cache.
std::shared_ptr<const Descriptor> cached_descriptor(const void* owner);

void cache_descriptor(const void* owner, std::shared_ptr<const Descriptor> descriptor);

/// Drops the owner's descriptor, if there is one. Closing a file can wait for its server, so that
/// is left to another thread.
void forget_descriptor(const void* owner);

}  // namespace tokenfeed

#pragma once

#include <cstring>
#include <stdexcept>
#include <string_view>

#include "fill/expand.h"

namespace tokenfeed {

/// Makes an `Expander` from what Python passes to `_cuda.expand` or `_core.expand_on_host`: the
/// bytes of an `Expansion`, the addresses of the two buffers, and the number of segments.
inline Expander expander_of(std::string_view layout, std::uintptr_t compact, std::uintptr_t buffer,
                            std::uint64_t segments) {
  if (layout.size() != sizeof(Expansion)) throw std::invalid_argument("this is not an expansion");
  Expander expander{{},
                    reinterpret_cast<const unsigned char*>(compact),
                    reinterpret_cast<unsigned char*>(buffer),
                    segments};
  std::memcpy(&expander.layout, layout.data(), layout.size());
  return expander;
}

}  // namespace tokenfeed

#pragma once

#include <cstring>
#include <stdexcept>
#include <string_view>

#include "fill/expand.h"

namespace tokenfeed {

/// From what Python passes to either module: an `Expansion` as bytes, and two addresses.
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

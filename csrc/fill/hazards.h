#pragma once

#include <string_view>

#include "base/numbers.h"

namespace tokenfeed {

/// Things in a batch that are allowed, but seldom meant. Each is one bit of a batch's `hazards`,
/// and _run/hazards.py has a warning for each.
enum Hazard : u32 {
  kNegativeId = 1,
  kCutBeforeLoss = 2,  ///< A row is full before it reaches any token that has loss.
};
/// The name of each bit, from the lowest up.
inline constexpr std::string_view kHazards[]{"negative id", "cut before loss"};

}  // namespace tokenfeed

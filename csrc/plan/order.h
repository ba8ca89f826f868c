#pragma once

#include <array>
#include <string_view>

#include "base/hash.h"

namespace tokenfeed {

// Each array has the names by which users know the values of the enum above it.
enum class Packing { kConcat, kGreedy, kBestFit, kSingle };
inline constexpr std::array<std::string_view, 4> kPackings{"concat", "greedy", "best_fit",
                                                           "single"};
enum class Overflow { kSplit, kTruncate, kDrop, kError };
inline constexpr std::array<std::string_view, 4> kOverflows{"split", "truncate", "drop", "error"};

/// These sizes fix the order. Only tests change them, to reach their edges with little data.
struct Geometry {
  u64 chunk_tokens = 1 << 15;
  u64 window_tokens = 1 << 25;
  u64 window_rows = 1024;  ///< A window is at least this many rows' worth of tokens.
};

/// With the data, everything that a stream of rows depends on.
struct Order {
  u64 seq_len = 0;
  Packing packing = Packing::kConcat;
  Overflow overflow = Overflow::kSplit;
  bool shuffle = false;
  u64 seed = 0;
  Geometry geometry;

  /// The key for one use of randomness by the source of this name.
  Key key(std::string_view source, std::string_view use) const {
    return Key().with(seed).with(source).with(use);
  }
};

}  // namespace tokenfeed

#pragma once

#include <string_view>

#include "base/hash.h"

namespace tokenfeed {

// Each array has the names by which users know the values of the enum above it.
enum class Packing { kConcat, kGreedy, kBestFit, kSingle };
inline constexpr std::string_view kPackings[]{"concat", "greedy", "best_fit", "single"};
enum class Overflow { kSplit, kTruncate, kDrop, kError };
inline constexpr std::string_view kOverflows[]{"split", "truncate", "drop", "error"};

/// The sizes of chunks and windows. The order of rows depends on them, so only tests change them,
/// to get several chunks and windows from little data.
struct Geometry {
  u64 chunk_tokens = 1 << 15;
  u64 window_tokens = 1 << 25;
  /// If this many rows hold more than `window_tokens`, windows are that large instead.
  u64 window_rows = 1024;
};

/// The settings that, together with the data, decide the rows and their order.
struct Order {
  u64 seq_len = 0;
  Packing packing = Packing::kConcat;
  Overflow overflow = Overflow::kSplit;
  bool shuffle = false;
  u64 seed = 0;
  Geometry geometry;

  /// The random key for one source and one purpose, as in `key("web", "rows")`.
  Key key(std::string_view source, std::string_view use) const {
    return Key().with(seed).with(source).with(use);
  }
};

}  // namespace tokenfeed

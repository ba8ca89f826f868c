#pragma once

#include <algorithm>
#include <string_view>

#include "base/hash.h"

namespace tokenfeed {

// Each array has the names by which users know the values of the enum above it.
enum class Packing { kConcat, kGreedy, kBestFit, kSingle, kDense };
inline constexpr std::string_view kPackings[]{"concat", "greedy", "best_fit", "single", "dense"};
enum class Overflow { kSplit, kTruncate, kDrop, kError, kCrop };
inline constexpr std::string_view kOverflows[]{"split", "truncate", "drop", "error", "crop"};

inline constexpr u64 kMostLanes = 1 << 20;

/// The sizes of chunks, windows and blocks. The order of rows depends on them, so only tests change
/// them, to get several of each from little data.
struct Geometry {
  u64 chunk_tokens = 1 << 15;
  u64 window_tokens = 1 << 25;
  /// If this many rows hold more than `window_tokens`, windows are that large instead.
  u64 window_rows = 1024;

  u64 block_tokens = 1 << 19;
  u64 fewest_block_rows = 16;  ///< If these hold more than `block_tokens`, blocks are that large.
  /// A small source gets smaller blocks, but not below this, as dense packing needs a choice of
  /// documents.
  u64 small_block_rows = 64;

  u64 full_block_rows(u64 seq_len) const {
    return std::max(fewest_block_rows, block_tokens / seq_len);
  }
};

/// The settings that, together with the data, decide the rows and their order.
struct Order {
  u64 seq_len = 0;
  Packing packing = Packing::kConcat;
  Overflow overflow = Overflow::kSplit;
  bool shuffle = false;
  u64 seed = 0;
  u64 lanes = 0;  ///< Above zero in order 2, and 0 in order 1.
  Geometry geometry;
  u64 pad_segments_to = 1;  ///< Each piece takes a multiple of this many slots.
  bool random_offset = false;

  bool has_blocks() const { return lanes > 0; }
  /// Whether rows are packed a window at a time, so that counting them means reading the data.
  bool has_windows() const { return !has_blocks() && packing != Packing::kConcat; }

  u64 count_windows(u64 num_tokens) const {
    const u64 window_tokens = std::max(geometry.window_tokens, geometry.window_rows * seq_len);
    return ceil_div(ceil_div(num_tokens, geometry.chunk_tokens),
                    ceil_div(window_tokens, geometry.chunk_tokens));
  }

  /// The random key for one source and one purpose, as in `key("web", "rows")`.
  Key key(std::string_view source, std::string_view use) const {
    return Key().with(seed).with(source).with(use);
  }
};

}  // namespace tokenfeed

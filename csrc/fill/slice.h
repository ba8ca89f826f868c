#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "base/numbers.h"
#include "fill/rules.h"

namespace tokenfeed {

/// How a row is shared among the ranks of context parallelism. With slots `a b c d e f g h` and two
/// ranks, each layout's comment says what rank 0 gets.
enum class SliceLayout {
  kContiguous,      ///< `a b c d`.
  kZigzag,          ///< `a b g h`. Early and late slots together even out causal attention's work.
  kZigzagSegments,  ///< The same of each segment: `a d e h`, if those are `a b c d` and `e f g h`.
};
inline constexpr std::string_view kSliceLayouts[]{"contiguous", "zigzag", "zigzag_segments"};

/// The slots from `begin` up to `end` of the whole flattened batch, which are written to each field
/// from its element `to` on.
struct Part {
  u32 begin;
  u32 end;
  u32 to;

  u64 element_of(u64 slot) const { return slot - begin + to; }
};

/// Which slots of each row this rank writes. By default, all of them.
struct Slice {
  u32 rank = 0;
  u32 size = 1;
  SliceLayout layout = SliceLayout::kContiguous;

  /// Replaces `parts` with this rank's parts of the row that has these spans, in order. The row, or
  /// each of its segments, must divide evenly into the layout's parts.
  void find_parts(std::span<const Span> row, std::vector<Part>& parts) const {
    parts.clear();
    u32 to = row.front().begin / size;
    const auto add = [&](u32 begin, u32 length) {
      parts.push_back({begin, begin + length, to});
      to += length;
    };
    const auto share = [&](u32 begin, u32 end) {
      const u32 length = (end - begin) / size;
      if (layout == SliceLayout::kContiguous) return add(begin + rank * length, length);
      add(begin + rank * (length / 2), length / 2);
      add(end - (rank + 1) * (length / 2), length / 2);
    };
    if (layout != SliceLayout::kZigzagSegments) return share(row.front().begin, row.back().end);
    for (u64 i = 0; i < row.size(); ++i) {
      if (i + 1 == row.size() || row[i + 1].starts_segment()) {
        share(row[i].segment_begin, row[i].end);
      }
    }
  }
};

}  // namespace tokenfeed

#include "fill/slice.h"

namespace tokenfeed {

void Slice::find_parts(std::span<const Span> row, std::vector<Part>& parts) const {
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
    if (i + 1 == row.size() || row[i + 1].starts_segment()) share(row[i].segment_begin, row[i].end);
  }
}

}  // namespace tokenfeed

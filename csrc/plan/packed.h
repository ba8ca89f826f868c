#pragma once

#include <span>
#include <vector>

#include "base/numbers.h"

namespace tokenfeed {

/// Items grouped into rows. An item is a piece, or stands for a piece or a preference pair.
template <class Item>
struct Packed {
  std::vector<Item> items = {};
  /// For each row, the index of its first item. It is empty if each row has `per_row` items.
  std::vector<u32> row_starts = {};
  u64 per_row = 1;

  u64 num_rows() const { return row_starts.empty() ? items.size() / per_row : row_starts.size(); }

  /// Says that the items which are added next are a new row.
  void start_row() { row_starts.push_back(static_cast<u32>(items.size())); }

  /// Appends row `i` of `other`. All the rows must come from that one.
  void add_row_of(const Packed& other, u64 i) {
    per_row = other.per_row;
    if (!other.row_starts.empty()) start_row();
    const std::span<const Item> added = other.row(i);
    items.insert(items.end(), added.begin(), added.end());
  }

  std::span<const Item> row(u64 i) const {
    if (row_starts.empty()) return {items.data() + i * per_row, per_row};
    const u64 end = i + 1 < num_rows() ? row_starts[i + 1] : items.size();
    return {items.data() + row_starts[i], items.data() + end};
  }
};

}  // namespace tokenfeed

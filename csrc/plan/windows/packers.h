#pragma once

#include <numeric>
#include <optional>
#include <stdexcept>
#include <vector>

#include "plan/order.h"
#include "plan/packed.h"
#include "plan/successor_set.h"

// The packers group items into rows. An item stands for a piece, or for a preference pair, and
// `slots(item)` is the room that it takes: at least 1, and at most `seq_len`.
namespace tokenfeed {

/// The rows so far, packed by how much room they have left. Of several rows with equal room, the
/// one that got a piece most recently is chosen.
class OpenRows {
 public:
  explicit OpenRows(u64 seq_len) : seq_len_(seq_len), rooms_(seq_len), top_(seq_len, kNone) {}

  u64 size() const { return under_.size(); }

  /// Chooses the row for a piece, starting one if none has room.
  u64 place(u64 length) {
    u64 row = size();
    u64 room = seq_len_;
    if (const std::optional<u64> best = rooms_.at_least(length)) {
      room = *best;
      row = top_[room];
      top_[room] = under_[row];
      if (top_[room] == kNone) rooms_.erase(room);
    } else {
      under_.push_back(kNone);
    }
    room -= length;
    under_[row] = top_[room];
    top_[room] = row;
    rooms_.insert(room);
    return row;
  }

 private:
  static constexpr u64 kNone = kUnlimited;

  u64 seq_len_;
  SuccessorSet rooms_;
  std::vector<u64> top_;    ///< For each amount of room, the top of a stack of such rows.
  std::vector<u64> under_;  ///< For each row, the next one down in its stack.
};

/// A stable counting sort, longest first.
template <class Item, class Slots>
void sort_by_slots(std::vector<Item>& items, u64 seq_len, Slots slots) {
  std::vector<u32> next(seq_len);
  for (const Item& item : items) ++next[seq_len - slots(item)];
  std::exclusive_scan(next.begin(), next.end(), next.begin(), u32{0});
  std::vector<Item> sorted(items.size());
  for (const Item& item : items) sorted[next[seq_len - slots(item)]++] = item;
  items = std::move(sorted);
}

/// Best-fit-decreasing: longest item first, each into the fullest row that has room for it. Takes
/// time linear in the number of items plus `seq_len`.
template <class Item, class Slots>
Packed<Item> pack_best_fit(std::vector<Item> items, u64 seq_len, Slots slots) {
  sort_by_slots(items, seq_len, slots);
  // Short items mostly go to the same row as the one before, so this list stays small.
  struct Run {
    u32 row, count;
  };
  std::vector<Run> runs;
  OpenRows rows(seq_len);
  for (const Item& item : items) {
    const auto row = static_cast<u32>(rows.place(slots(item)));
    if (runs.empty() || runs.back().row != row) runs.push_back({row, 0});
    ++runs.back().count;
  }
  Packed<Item> packed{std::vector<Item>(items.size()), std::vector<u32>(rows.size())};
  std::vector<u32>& starts = packed.row_starts;
  for (const Run& run : runs) starts[run.row] += run.count;
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (; !runs.empty(); runs.pop_back()) {
    for (u32 left = runs.back().count; left > 0; --left, items.pop_back()) {
      packed.items[--starts[runs.back().row]] = items.back();
    }
  }
  return packed;
}

template <class Item, class Slots>
Packed<Item> pack_greedy(std::vector<Item> items, u64 seq_len, Slots slots) {
  std::vector<u32> row_starts;
  u64 room = 0;
  for (u32 i = 0; i < items.size(); ++i) {
    const u64 needed = slots(items[i]);
    if (needed > room) {
      row_starts.push_back(i);
      room = seq_len;
    }
    room -= needed;
  }
  return {std::move(items), std::move(row_starts)};
}

template <class Item, class Slots>
Packed<Item> pack(Packing packing, std::vector<Item> items, u64 seq_len, Slots slots) {
  if (packing == Packing::kBestFit) return pack_best_fit(std::move(items), seq_len, slots);
  if (packing == Packing::kGreedy) return pack_greedy(std::move(items), seq_len, slots);
  if (packing == Packing::kSingle) return {std::move(items)};
  throw std::logic_error("this packing has no packer");
}

}  // namespace tokenfeed

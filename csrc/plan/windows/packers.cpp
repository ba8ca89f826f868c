#include <numeric>
#include <optional>
#include <stdexcept>

#include "plan/successor_set.h"
#include "plan/windows/window.h"

namespace tokenfeed {
namespace {

/// The rows so far, grouped by how much room they have left. Of several rows with equal room, the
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

/// Sorts the pieces by `bucket_of(index)`, with a stable counting sort. Each bucket becomes one row
/// of the result.
template <class Fn>
Packed group(const std::vector<Piece>& pieces, u64 buckets, Fn&& bucket_of) {
  Packed grouped{std::vector<Piece>(pieces.size()), std::vector<u64>(buckets)};
  std::vector<u64>& starts = grouped.row_starts;
  for (u64 i = 0; i < pieces.size(); ++i) ++starts[bucket_of(i)];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (u64 i = pieces.size(); i-- > 0;) grouped.pieces[--starts[bucket_of(i)]] = pieces[i];
  return grouped;
}

/// Best-fit-decreasing: longest piece first, each into the fullest row that has room for it. Takes
/// time linear in the number of pieces plus `seq_len`. Lengths are first rounded up to a
/// `multiple`.
Packed pack_best_fit(std::vector<Piece> pieces, u64 seq_len, u64 multiple) {
  const auto slots = [&](u64 i) { return round_up(pieces[i].length, multiple); };
  pieces = group(pieces, seq_len, [&](u64 i) { return seq_len - slots(i); }).pieces;
  OpenRows rows(seq_len);
  std::vector<u64> row_of(pieces.size());
  for (u64 i = 0; i < pieces.size(); ++i) row_of[i] = rows.place(slots(i));
  return group(pieces, rows.size(), [&](u64 i) { return row_of[i]; });
}

Packed pack_greedy(std::vector<Piece> pieces, u64 seq_len, u64 multiple) {
  std::vector<u64> row_starts;
  u64 room = 0;
  for (u64 i = 0; i < pieces.size(); ++i) {
    const u64 slots = round_up(pieces[i].length, multiple);
    if (slots > room) {
      row_starts.push_back(i);
      room = seq_len;
    }
    room -= slots;
  }
  return {std::move(pieces), std::move(row_starts)};
}

Packed pack_single(std::vector<Piece> pieces) {
  std::vector<u64> row_starts(pieces.size());
  std::iota(row_starts.begin(), row_starts.end(), u64{0});
  return {std::move(pieces), std::move(row_starts)};
}

}  // namespace

Packed pack(Packing packing, std::vector<Piece> pieces, u64 seq_len, u64 multiple) {
  if (packing == Packing::kBestFit) return pack_best_fit(std::move(pieces), seq_len, multiple);
  if (packing == Packing::kGreedy) return pack_greedy(std::move(pieces), seq_len, multiple);
  if (packing == Packing::kSingle) return pack_single(std::move(pieces));
  throw std::logic_error("this packing has no packer");
}

}  // namespace tokenfeed

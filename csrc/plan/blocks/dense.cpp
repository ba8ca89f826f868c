#include "plan/blocks/dense.h"

#include <array>

#include "base/interrupt.h"
#include "plan/successor_set.h"

namespace tokenfeed {
namespace {

/// The pieces that have no row yet, as a stack for each length.
class Pool {
 public:
  Pool(std::vector<Piece> pieces, u64 seq_len)
      : pieces_(std::move(pieces)),
        seq_len_(seq_len),
        gaps_(seq_len),
        top_(seq_len + 1, kNone),
        under_(pieces_.size()) {
    for (auto i = static_cast<u32>(pieces_.size()); i-- > 0;) push(i);
  }

  /// The length of the longest piece of at most `most` tokens, or 0 if there is none.
  u64 longest(u64 most) const {
    return seq_len_ - gaps_.at_least(seq_len_ - most).value_or(seq_len_);
  }

  /// The shorter length of the most even two pieces that make `room`, or 0 if no two do. Neither is
  /// longer than `most`. One piece of length `taken` is left out of account.
  u64 shorter_half(u64 room, u64 most, u64 taken = 0) const {
    for (u64 half = longest(room / 2); half > 0 && room - half <= most; half = longest(half - 1)) {
      const u64 other = room - half;
      if (has(other, 1u + (other == half) + (other == taken))) return half;
    }
    return 0;
  }

  /// The length of the piece to cut for a row that has `room` left.
  u64 best_to_cut(u64 room) const {
    const u64 most = longest(seq_len_);
    for (u64 partner = most; room + seq_len_ - partner <= most; partner = longest(partner - 1)) {
      const u64 length = room + seq_len_ - partner;
      if (has(length, 1u + (length == partner))) return length;
    }
    return most;
  }

  Piece take(u64 length) { return pieces_[pop(length)]; }

  /// Takes the first `head` tokens of a piece of `length`, and leaves the rest.
  Piece cut(u64 length, u64 head) {
    const u32 i = pop(length);
    const Piece taken{pieces_[i].start, static_cast<u32>(head), true, pieces_[i].is_tail};
    pieces_[i].is_tail = true;
    pieces_[i].start += head;
    pieces_[i].length -= taken.length;
    push(i);
    return taken;
  }

 private:
  static constexpr u32 kNone = ~u32{0};

  bool has(u64 length, u64 count) const {
    for (u32 i = top_[length]; i != kNone; i = under_[i]) {
      if (--count == 0) return true;
    }
    return false;
  }

  void push(u32 i) {
    const u64 length = pieces_[i].length;
    under_[i] = top_[length];
    top_[length] = i;
    gaps_.insert(seq_len_ - length);
  }

  u32 pop(u64 length) {
    const u32 i = top_[length];
    top_[length] = under_[i];
    if (top_[length] == kNone) gaps_.erase(seq_len_ - length);
    return i;
  }

  std::vector<Piece> pieces_;
  u64 seq_len_;
  SuccessorSet gaps_;       ///< For each length in the pool, by how much it falls short of a row.
  std::vector<u32> top_;    ///< For each length, the piece to use next.
  std::vector<u32> under_;  ///< For each piece, the next one down in its stack.
};

/// The lengths of up to three pieces that make exactly `room`, followed by zeros.
std::array<u64, 3> closing_lengths(const Pool& pool, u64 room) {
  const u64 fitting = pool.longest(room);
  if (fitting == room) return {room};
  if (const u64 half = pool.shorter_half(room, fitting)) return {room - half, half};
  for (u64 first = fitting; 3 * first >= room; first = pool.longest(first - 1)) {
    const u64 rest = room - first;
    if (const u64 half = pool.shorter_half(rest, first, first)) return {first, rest - half, half};
  }
  return {};
}

/// Appends one row's pieces. The pool is not empty.
void fill_row(Pool& pool, u64 seq_len, std::vector<Piece>& out) {
  u64 room = seq_len;
  while (const u64 longest = pool.longest(seq_len)) {
    check_interrupt();
    if (longest > room) return out.push_back(pool.cut(pool.best_to_cut(room), room));
    out.push_back(pool.take(longest));
    if ((room -= longest) == 0) return;
    const std::array<u64, 3> lengths = closing_lengths(pool, room);
    for (const u64 length : lengths) {
      if (length > 0) out.push_back(pool.take(length));
    }
    if (lengths[0] > 0) return;
  }
}

}  // namespace

Packed<Piece> pack_dense(std::vector<Piece> pieces, u64 seq_len) {
  Packed<Piece> packed;
  packed.items.reserve(pieces.size() + pieces.size() / 8);
  Pool pool(std::move(pieces), seq_len);
  while (pool.longest(seq_len) > 0) {
    packed.start_row();
    fill_row(pool, seq_len, packed.items);
  }
  return packed;
}

}  // namespace tokenfeed

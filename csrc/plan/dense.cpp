#include "plan/dense.h"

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

  /// The shorter length of the most even two pieces that make `room`, or 0 if no two do.
  u64 shorter_half(u64 room) const {
    const u64 most = longest(room);
    for (u64 half = longest(room / 2); half > 0 && room - half <= most; half = longest(half - 1)) {
      const u32 other = top_[room - half];
      if (other != kNone && (2 * half < room || under_[other] != kNone)) return half;
    }
    return 0;
  }

  Piece take(u64 length) { return pieces_[pop(length)]; }

  /// Takes the first `head` tokens of a piece of `length`, and leaves the rest.
  Piece cut(u64 length, u64 head) {
    const u32 i = pop(length);
    const Piece taken{pieces_[i].start, static_cast<u32>(head), true};
    pieces_[i].start += head;
    pieces_[i].length -= taken.length;
    push(i);
    return taken;
  }

 private:
  static constexpr u32 kNone = ~u32{0};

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

/// Adds one or two pieces to a row that has `room` slots left, and returns the room left then.
u64 add_to_row(Pool& pool, u64 room, u64 seq_len, std::vector<Piece>& out) {
  const u64 fitting = pool.longest(room);
  if (fitting == 0) {
    if (const u64 longest = pool.longest(seq_len); longest > 0)
      out.push_back(pool.cut(longest, room));
    return 0;
  }
  if (const u64 half = fitting < room ? pool.shorter_half(room) : 0; half > 0) {
    out.push_back(pool.take(room - half));
    out.push_back(pool.take(half));
    return 0;
  }
  out.push_back(pool.take(fitting));
  return room - fitting;
}

}  // namespace

Packed pack_dense(std::vector<Piece> pieces, u64 seq_len) {
  Packed packed;
  packed.pieces.reserve(pieces.size() + pieces.size() / 8);
  Pool pool(std::move(pieces), seq_len);
  while (const u64 longest = pool.longest(seq_len)) {
    check_interrupt();
    packed.row_starts.push_back(packed.pieces.size());
    packed.pieces.push_back(pool.take(longest));
    for (u64 room = seq_len - longest; room > 0;) {
      room = add_to_row(pool, room, seq_len, packed.pieces);
    }
  }
  return packed;
}

}  // namespace tokenfeed

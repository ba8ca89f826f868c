#pragma once

#include <algorithm>
#include <optional>

#include "base/rows.h"
#include "plan/order.h"

namespace tokenfeed {

/// `random_offset`: an epoch reads its source from an offset to the end, and then from the start.
/// With offset 3, `a b c d e` is read as `d e a b c`. Without the option, the offset is 0.
class Rotation {
 public:
  Rotation(u64 num_tokens, const Order& order, std::string_view name) : num_tokens_(num_tokens) {
    if (order.random_offset) key_ = order.key(name, "offset");
  }

  /// Calls `fn(piece)` for the one or two pieces of the source that `tokens` of the epoch stand
  /// for. `seq_len` is that with which the epoch began.
  template <class Fn>
  void for_each_piece(Range tokens, u64 epoch, u64 seq_len, Fn&& fn) const {
    u64 start = tokens.begin;
    if (key_)
      start = (start + below(key_->bits(epoch), std::min(seq_len, num_tokens_))) % num_tokens_;
    const u64 length = std::min(tokens.size(), num_tokens_ - start);
    fn(Piece{start, static_cast<u32>(length), start + length < num_tokens_});
    if (const u64 rest = tokens.size() - length; rest > 0) {
      fn(Piece{.start = 0, .length = static_cast<u32>(rest), .continues = true, .is_tail = true});
    }
  }

 private:
  u64 num_tokens_;
  std::optional<Key> key_;
};

}  // namespace tokenfeed

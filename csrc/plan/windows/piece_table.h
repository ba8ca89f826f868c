#pragma once

#include <algorithm>
#include <bit>
#include <span>
#include <vector>

#include "base/rows.h"

namespace tokenfeed {

/// Gives each piece of a window an id of 4 bytes, which is all that is shuffled and packed.
///
/// A window may have tens of millions of very short documents. Such a one is stored in its id
/// alone: its length, its chunk, and its offset in that chunk. Any other id is an index into a
/// list.
class PieceTable {
 public:
  using Id = u32;

  PieceTable() = default;
  /// The fewer chunks there are, the more bits are left for the length: with 1,024, it is up to 64.
  explicit PieceTable(u64 num_chunks)
      : length_bits_(16 - std::min(static_cast<u32>(std::bit_width(num_chunks - 1)), 16u)) {}

  /// `chunk` is the position of the chunk in which the piece starts.
  Id add(const Piece& piece, u64 chunk) {
    const u64 offset = piece.start - chunk, length = piece.length - 1;
    if (!piece.continues && !piece.is_tail && length >> length_bits_ == 0 && offset < kOffsets) {
      if (chunks_.empty() || chunks_.back() != chunk) chunks_.push_back(chunk);
      const u64 bits = ((chunks_.size() - 1) * kOffsets + offset) << length_bits_ | length;
      if (bits < kShort) return static_cast<Id>(kShort + bits);
    }
    listed_.push_back(piece);
    return static_cast<Id>(listed_.size() - 1);
  }

  Piece operator[](Id id) const {
    if (id < kShort) return listed_[id];
    const u64 place = (id - kShort) >> length_bits_;
    return {chunks_[place / kOffsets] + place % kOffsets, length_of(id)};
  }

  u32 length_of(Id id) const {
    return id < kShort ? listed_[id].length : (id & ((1u << length_bits_) - 1)) + 1;
  }

  /// Forgets all but these pieces, whose ids it changes.
  void keep_only(std::span<Id> ids) {
    std::vector<Piece> kept;
    kept.reserve(std::min(ids.size(), listed_.size()));
    for (Id& id : ids) {
      if (id >= kShort) continue;
      kept.push_back(listed_[id]);
      id = static_cast<Id>(kept.size() - 1);
    }
    listed_ = std::move(kept);
  }

  static constexpr u32 kMostPieces = u32{1} << 31;

 private:
  static constexpr u32 kShort = kMostPieces;
  static constexpr u32 kOffsets = 1 << 15;  ///< The tokens of a chunk.

  u32 length_bits_ = 0;
  std::vector<Piece> listed_;
  std::vector<u64> chunks_;  ///< The positions of those that have a short piece.
};

}  // namespace tokenfeed

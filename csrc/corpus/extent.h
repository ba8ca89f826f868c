#pragma once

#include <vector>

#include "formats/copy.h"

namespace tokenfeed {

/// Tokens that are consecutive both in a corpus and in one shard. They are read from `copy` if
/// there is one, and otherwise from the shard's files.
struct Extent {
  const Shard& shard;
  Range tokens;  ///< Counted from the start of the shard.
  u64 position;  ///< Where its first token is in the corpus.
  const Copy* copy = nullptr;

  /// Add this to a position in the shard to get the position in the corpus. If a slice starts
  /// inside the shard, the subtraction wraps around below zero, and that addition wraps it back.
  u64 base() const { return position - tokens.begin; }

  /// Calls `fn(const std::byte*)` with the ids of `part`, some of `tokens`.
  template <class Fn>
  void visit(Range part, Scratch& scratch, Fn&& fn) const {
    copy != nullptr ? fn(copied_ids(part.begin))
                    : shard.file->visit(shard.bytes_of(part), scratch, fn);
  }

  void read(std::byte* out) const;
  /// The loss weights are 1 if the shard stores none.
  void read_weights(Scratch& scratch, float* out) const;

  // Each of these appends positions in the corpus.
  void find_pairs(std::vector<Pair>& pairs) const;
  /// For a shard that stores its boundaries: where documents start.
  void find_starts(std::vector<u64>& starts) const;
  /// For any other: where its index has the delimiter, plus `shift`. False if it must be scanned.
  bool find_delimiters(u64 shift, std::vector<u64>& found) const;

 private:
  const std::byte* copied_ids(u64 token) const {
    if (copy->ids == nullptr) throw std::logic_error("an excerpt lacks the ids");
    return copy->ids + (token - copy->tokens.begin) * shard.layout.type.width;
  }

  void find_copied(u64 shift, std::vector<u64>& found) const;
};

}  // namespace tokenfeed

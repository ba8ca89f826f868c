#pragma once

#include "fill/segments.h"

namespace tokenfeed {

/// Copies the tokens of rows out of their files, and checks their ids. Every thread has its own.
class TokenCopier {
 public:
  TokenCopier(const FillSpec& spec, const std::vector<Corpus>& corpora)
      : spec_(spec), corpora_(corpora) {}

  /// Starts loading row `index` into the CPU's cache, as shuffled rows lie where the CPU can't
  /// guess. `after_another` says that one other row will be copied first.
  void expect(const Rows& rows, u64 index, bool after_another);

  /// Writes each token to `ids` and `labels`, and the token that follows it to `targets`. Each
  /// points to the row's first slot, or is null. `write_segment` then marks the slots without loss.
  template <class Id>
  void copy(const CutRow& row, Id* ids, i64* targets, i64* labels);

  /// Writes the tokens to their slots of a compact batch, and the last target of each of the row's
  /// segments, of which `segment` is the first.
  void copy_compact(const CutRow& row, std::byte* batch, CompactSegment* segment);

 private:
  template <class Fn>
  void read(const Corpus& corpus, Range range, Fn&& fn) {
    corpus.visit(range, scratch_, [&](const std::byte* tokens) {
      check_ids(corpus, range, tokens);
      fn(tokens);
    });
  }

  void check_ids(const Corpus& corpus, Range range, const std::byte* tokens) const;

  const FillSpec& spec_;
  const std::vector<Corpus>& corpora_;
  const std::byte* next_row_ = nullptr;  ///< Loaded bit by bit during the next `copy`.
  Scratch scratch_;
};

}  // namespace tokenfeed

#pragma once

#include <utility>

#include "fill/segments.h"

namespace tokenfeed {

/// Copies the tokens of rows out of their excerpts, and checks their ids. Every thread has its own.
class TokenCopier {
 public:
  explicit TokenCopier(const FillSpec& spec) : spec_(spec) {}

  /// Writes each token of the row's `parts` to `ids` and `labels`, and the token that follows it to
  /// `targets`. Each of the three points to the field's start, or is null if that field is not
  /// wanted. `write_span` then marks the slots without loss.
  template <class Id>
  void copy(const CutRow& row, std::span<const Part> parts, Id* ids, i64* targets, i64* labels);

  /// Writes the row's tokens to their slots of a compact batch, and sets `last_target` in each of
  /// the row's spans. `span` points to the first of those.
  void copy_compact(const CutRow& row, std::byte* batch, CompactSpan* span);

  /// Whether a negative id has been copied since this was last called.
  bool take_negative_id() { return std::exchange(saw_negative_id_, false); }

 private:
  template <class Fn>
  void read(const Corpus& corpus, Range range, Fn&& fn) {
    corpus.visit(range, scratch_, [&](const std::byte* tokens) {
      check_ids(corpus, range, tokens);
      fn(tokens);
    });
  }

  void check_ids(const Corpus& corpus, Range range, const std::byte* tokens);

  const FillSpec& spec_;
  Scratch scratch_;
  bool saw_negative_id_ = false;
};

}  // namespace tokenfeed

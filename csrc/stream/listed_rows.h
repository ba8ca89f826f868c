#pragma once

#include <vector>

#include "stream/row_source.h"

namespace tokenfeed {

/// A source of rows that were planned elsewhere, such as in Python. Each row is `per_row`
/// consecutive entries of `pieces`. If `end_with_target`, empty pieces are left out, and a row's
/// last token is only a target; see `Rows::end_with_target`.
class ListedRows final : public RowSequence {
 public:
  ListedRows(Corpus corpus, std::vector<Piece> pieces, u64 per_row, bool end_with_target)
      : corpus_(std::move(corpus)),
        pieces_(std::move(pieces)),
        per_row_(per_row),
        end_with_target_(end_with_target) {}

  std::vector<Corpus> corpora() const override { return {corpus_}; }
  u64 available(u64 wanted) override { return std::min(wanted, pieces_.size() / per_row_ - row_); }
  void skip(u64 count) override { row_ += count; }

  void take(u64 count, Rows& out) override {
    for (; count > 0; --count, ++row_) {
      out.add_row({.source = 0});
      for (const Piece& piece : std::span(pieces_).subspan(row_ * per_row_, per_row_)) {
        if (piece.length > 0 || !end_with_target_) out.add_piece(piece);
      }
      if (end_with_target_) out.end_with_target();
    }
  }

 private:
  Corpus corpus_;
  std::vector<Piece> pieces_;
  u64 per_row_;
  bool end_with_target_;
  u64 row_ = 0;
};

}  // namespace tokenfeed

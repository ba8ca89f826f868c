#pragma once

#include <array>

#include "base/rows.h"
#include "corpus/corpus.h"

namespace tokenfeed {

/// The pieces of a row that is cropped from a long document.
///
/// The plan has only `piece`: any seq_len consecutive tokens of the document. Take the document
/// `CLS a b c d e EOS` and the piece `b c d e`. Its two outer tokens give way to the document's
/// own, if those are the vocabulary's `first_id` and `last_id`: the row is `CLS`, `c d` and `EOS`.
class Crop {
 public:
  /// Reads the document's first and last token.
  Crop(const Corpus& corpus, Range document, Piece piece) {
    const u64 first = corpus.has_id_at(document.begin, corpus.vocabulary().first_id);
    const u64 last =
        piece.length > first && corpus.has_id_at(document.end - 1, corpus.vocabulary().last_id);
    add({document.begin, document.begin + first});
    add({piece.start + first, piece.end() - last});
    add({document.end - last, document.end});
    pieces_[size_ - 1].continues = pieces_[size_ - 1].end() < document.end;
  }

  /// In order. Where one ends, the document's tokens don't go on in the next.
  std::span<const Piece> pieces() const { return {pieces_.data(), size_}; }

 private:
  void add(Range tokens) {
    if (tokens.size() == 0) return;
    if (size_ == 0 || pieces_[size_ - 1].end() != tokens.begin) {
      pieces_[size_++].start = tokens.begin;
    }
    pieces_[size_ - 1].length += static_cast<u32>(tokens.size());
  }

  std::array<Piece, 3> pieces_;
  u64 size_ = 0;
};

}  // namespace tokenfeed

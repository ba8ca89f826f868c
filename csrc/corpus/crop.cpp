#include "corpus/crop.h"

namespace tokenfeed {

Crop::Crop(const Corpus& corpus, Range document, Piece piece) {
  const u64 first = corpus.has_id_at(document.begin, corpus.vocabulary().first_id);
  const u64 last =
      piece.length > first && corpus.has_id_at(document.end - 1, corpus.vocabulary().last_id);
  add({document.begin, document.begin + first});
  add({piece.start + first, piece.end() - last});
  add({document.end - last, document.end});
  pieces_[size_ - 1].continues = pieces_[size_ - 1].end() < document.end;
}

void Crop::add(Range tokens) {
  if (tokens.size() == 0) return;
  if (size_ == 0 || pieces_[size_ - 1].end() != tokens.begin) pieces_[size_++].start = tokens.begin;
  pieces_[size_ - 1].length += static_cast<u32>(tokens.size());
}

}  // namespace tokenfeed

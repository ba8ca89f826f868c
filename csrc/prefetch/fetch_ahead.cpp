#include "prefetch/fetch_ahead.h"

#include <map>

#include "corpus/boundaries.h"

namespace tokenfeed {

FetchAhead::FetchAhead(const std::vector<Corpus>& corpora, const Rows& rows, Reads reads)
    : are_ids_read_(reads.ids) {
  std::map<i32, std::vector<Range>> wanted;
  for (u64 i = 0; i < rows.size(); ++i) {
    const Row& row = rows.row(i);
    const Corpus& corpus = corpora[static_cast<u64>(row.source)];
    if (!corpus.is_distant() || row.excerpt != nullptr) continue;
    if (!reads.ids && !reads.boundaries && !corpus.has_weights() && !corpus.has_pairs()) continue;
    for (const Piece& piece : rows.pieces(i)) {
      wanted[row.source].push_back({piece.start, piece.end()});
    }
    if (const auto [begin, end] = row.cropped; begin < end) {
      wanted[row.source].insert(wanted[row.source].end(), {{begin, begin + 1}, {end - 1, end}});
    }
  }
  for (const auto& [source, tokens] : wanted) {
    excerpts_.emplace_back(source, Excerpt(corpora[static_cast<u64>(source)], tokens, reads));
  }
}

u64 FetchAhead::bytes() const {
  u64 sum = 0;
  for (const auto& [source, excerpt] : excerpts_) sum += excerpt.bytes();
  return sum;
}

void FetchAhead::attach(const std::vector<Corpus>& corpora, Rows& rows) {
  for (auto& [source, excerpt] : excerpts_) {
    const std::shared_ptr<const Corpus> copy = excerpt.take();
    for (u64 i = 0; i < rows.size() && copy != nullptr; ++i) {
      if (rows.row(i).source != source || rows.row(i).excerpt != nullptr) continue;
      rows.set_excerpt(i, copy);
      for (const Piece& piece : rows.pieces(i)) {
        if (are_ids_read_ && !piece.continues) {
          confirm_indexed_edge(corpora[static_cast<u64>(source)], *copy, piece.end());
        }
      }
    }
  }
}

}  // namespace tokenfeed

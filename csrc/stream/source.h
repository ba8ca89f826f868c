#pragma once

#include <string>
#include <vector>

#include "corpus/corpus.h"
#include "plan/blocks/open_rounds.h"
#include "plan/cursor.h"

namespace tokenfeed {

struct Source {
  std::string name;
  Corpus corpus;
  u64 weight;
  std::shared_ptr<Shelf> shelf = std::make_shared<Shelf>();  ///< Only order 2 uses it.
};

/// What the weights of a blend add up to, but for rounding; see _corpus/blend.py.
inline constexpr u64 kWeightScale = u64{1} << 48;

inline std::vector<Corpus> corpora_of(const std::vector<Source>& sources) {
  std::vector<Corpus> corpora;
  for (const Source& source : sources) corpora.push_back(source.corpus);
  return corpora;
}

/// A place in a dataset's rows.
struct Place {
  u64 rows = 0;                 ///< The rows before it, in its epoch or in the endless stream.
  std::vector<Cursor> cursors;  ///< One for each source.
};

}  // namespace tokenfeed

#pragma once

#include <vector>

#include "base/rows.h"
#include "corpus/corpus.h"

namespace tokenfeed {

/// Tells the kernel which pages planned rows will need. That costs a system call per piece, as much
/// as filling it, so while the hints cause no reading they are given ever more rarely.
class ReadAhead {
 public:
  explicit ReadAhead(const std::vector<Corpus>& corpora) : corpora_(corpora) {}

  void announce(const Rows& rows);

 private:
  const std::vector<Corpus>& corpora_;
  u64 needless_ = 0;  ///< Batches in a row whose hints caused no reading.
  u64 to_skip_ = 0;
};

}  // namespace tokenfeed

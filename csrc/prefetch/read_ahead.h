#pragma once

#include <vector>

#include "base/rows.h"
#include "corpus/corpus.h"

namespace tokenfeed {

/// Tells the kernel which pages planned rows will need. That costs a system call per run of tokens,
/// as much as filling it, so while the hints cause no reading they are given ever more rarely.
class ReadAhead {
 public:
  explicit ReadAhead(const std::vector<Corpus>& corpora);

  void announce(const Rows& rows);

 private:
  bool follows_on(const Rows& rows);
  void hint(const Rows& rows) const;

  const std::vector<Corpus>& corpora_;
  bool all_mapped_;
  i32 last_source_ = 0;
  u64 last_end_ = 0;
  u64 needless_ = 0;  ///< Batches in a row whose hints caused no reading.
  u64 to_skip_ = 0;
};

}  // namespace tokenfeed

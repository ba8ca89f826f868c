#pragma once

#include <vector>

#include "base/rows.h"
#include "corpus/corpus.h"

namespace tokenfeed {

/// Tells the kernel which pages the planned rows will need. A hint is one system call for each
/// stretch of consecutive tokens, which costs as much as copying them. So while hints cause no
/// reading from disk, because the pages are cached, ever more batches go without them.
/// Distant files get no hints, but a `FetchAhead`.
class ReadAhead {
 public:
  explicit ReadAhead(const std::vector<Corpus>& corpora);

  void announce(const Rows& rows);

 private:
  bool follows_on(const Rows& rows);
  void hint(const Rows& rows) const;

  const std::vector<Corpus>& corpora_;
  bool all_local_;
  i32 last_source_ = 0;
  u64 last_end_ = 0;
  u64 needless_ = 0;  ///< How many consecutive batches' hints caused no reading.
  u64 to_skip_ = 0;   ///< How many of the next batches get no hints.
};

}  // namespace tokenfeed

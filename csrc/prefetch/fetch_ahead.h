#pragma once

#include <vector>

#include "base/rows.h"
#include "corpus/excerpt.h"

namespace tokenfeed {

/// Fetches what one batch's rows need of distant files, from when the batch is planned. Otherwise a
/// worker would wait for one read after another. Rows that already have an excerpt are left alone.
class FetchAhead {
 public:
  FetchAhead(const std::vector<Corpus>& corpora, const Rows& rows, Reads reads);

  u64 bytes() const;

  /// Waits for the copies, and makes the same `rows` read from them.
  void attach(const std::vector<Corpus>& corpora, Rows& rows);

 private:
  std::vector<std::pair<i32, Excerpt>> excerpts_;  ///< Each with its source.
  bool are_ids_read_;
};

}  // namespace tokenfeed

#pragma once

#include <vector>

#include "base/rows.h"
#include "corpus/corpus.h"

namespace tokenfeed {

/// A cursor over planned rows: all that batching, filling and prefetching know of an order.
///
/// One thread at a time uses it, and only forwards, so it needs no locks and may be sequential.
class RowSource {
 public:
  virtual ~RowSource() = default;

  /// What `Row::source` indexes.
  virtual std::vector<Corpus> corpora() const = 0;

  /// How many of the next `wanted` rows exist. Only those may be skipped or taken.
  virtual u64 available(u64 wanted) = 0;

  virtual void skip(u64 count) = 0;
  virtual void take(u64 count, Rows& out) = 0;
};

}  // namespace tokenfeed

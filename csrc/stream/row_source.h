#pragma once

#include <vector>

#include "base/rows.h"
#include "corpus/corpus.h"

namespace tokenfeed {

/// Gives out planned rows in order. Batching, filling and prefetching see every order, the loader's
/// and the drop-ins', only through this interface.
///
/// One thread at a time uses it, and only forwards. So an implementation needs no locks, and may
/// work out each row from those before it.
class RowSource {
 public:
  virtual ~RowSource() = default;

  /// The corpora that the rows come from. `Row::source` is an index into this list.
  virtual std::vector<Corpus> corpora() const = 0;

  /// How many of the next `wanted` rows exist. Only those may be skipped or taken.
  virtual u64 available(u64 wanted) = 0;

  virtual void skip(u64 count) = 0;
  virtual void take(u64 count, Rows& out) = 0;

  /// Called after the last row of each global batch has been skipped or taken.
  virtual void end_batch() {}
};

}  // namespace tokenfeed

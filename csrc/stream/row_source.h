#pragma once

#include <vector>

#include "base/rows.h"
#include "corpus/corpus.h"

namespace tokenfeed {

/// What a row that is not filler is read from.
inline const Corpus& corpus_of(const Row& row, const std::vector<Corpus>& corpora) {
  return row.excerpt != nullptr ? *row.excerpt : corpora[static_cast<u64>(row.source)];
}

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

  /// How many of the next `wanted` rows exist. Only those may be dealt.
  virtual u64 available(u64 wanted) = 0;

  /// Moves past a global batch of `count` rows. Appends those at the places `own` to `out`, and the
  /// rest to `others` unless that is null. The source decides which row has which place.
  virtual void deal(u64 count, Range own, Rows& out, Rows* others) = 0;

  /// Says that only one batch or update will be dealt, so that nothing need be done for later ones.
  virtual void expect_little() {}
  /// Says that no more batches than these will be dealt, so that nothing is fetched beyond them.
  virtual void expect_at_most(u64 /*batches*/) {}
  /// Says that the documents' boundaries in each row will be looked up.
  virtual void expect_boundaries() {}
};

/// A source that deals a batch's rows in the order in which they come.
class RowSequence : public RowSource {
 public:
  virtual void skip(u64 count) = 0;
  virtual void take(u64 count, Rows& out) = 0;

  void deal(u64 count, Range own, Rows& out, Rows* others) final {
    const auto pass = [&](u64 rows) { others != nullptr ? take(rows, *others) : skip(rows); };
    pass(own.begin);
    take(own.size(), out);
    pass(count - own.end);
    end_batch();
  }

 private:
  virtual void end_batch() {}
};

}  // namespace tokenfeed

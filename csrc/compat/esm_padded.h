#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "compat/esm_packer.h"
#include "compat/esm_plain.h"
#include "stream/row_source.h"

namespace tokenfeed {

/// The rows of the ESM2 speedrun's DistributedPaddedDataLoader. Its files are in sorted order for
/// the first pass and reshuffled for each later one. An empty, ragged row is its end signal.
class EsmPaddedRows final : public RowSequence {
 public:
  /// The corpus must have an EOS id.
  EsmPaddedRows(Corpus corpus, const EsmShape& shape, u64 max_epochs);

  std::vector<Corpus> corpora() const override { return {corpus_}; }
  u64 available(u64 wanted) override;
  void skip(u64 count) override;
  void take(u64 count, Rows& out) override;

  /// The rows that follow a reset() made after `batches` batches. Across a reset, the original
  /// keeps its shuffled file order and its unfinished document, and so does exact mode.
  std::shared_ptr<EsmPaddedRows> after_reset(u64 batches);

 private:
  /// The original's state just after it has loaded a shard, whose rows start at `first_row`. A
  /// reset during that shard would carry this state over.
  struct Load {
    u64 first_row;
    u64 reshuffles;
    std::vector<Range> unfinished;
  };

  bool plan_more();
  bool plan_whole_shard();
  void open_next_shard();
  u64 scan(u64 most_tokens);

  /// A reader thread that was stuck in a read may still be here when `after_reset` is called.
  std::recursive_mutex mutex_;
  Corpus corpus_;
  EsmShape shape_;
  u64 max_epochs_;
  std::vector<Range> shards_;

  std::vector<u64> first_order_;
  std::vector<u64> order_;
  std::vector<u64> reshuffle_seeds_;  ///< In exact mode, the seed of each reshuffle so far.
  std::vector<Load> loads_;           ///< In exact mode, one for each shard loaded so far.
  u64 shards_opened_ = 0;
  u64 current_ = 0;
  Range unscanned_;
  std::vector<Range> unfinished_;  ///< The tokens scanned since the last EOS.
  u64 rows_passed_ = 0;
  EsmPacker packer_;
  Scratch scratch_;
};

}  // namespace tokenfeed

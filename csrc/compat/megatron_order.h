#pragma once

#include <memory>
#include <span>

#include "base/rows.h"
#include "corpus/corpus.h"

namespace tokenfeed {

/// The sizes of one source's order. Megatron lists the sequences once for each epoch, shuffles that
/// list, cuts its tokens into samples, and shuffles the samples. A sample has seq_len + 1 tokens,
/// and its last token is also the next sample's first.
struct MegatronShape {
  Range sequences;  ///< The shard's sequences that belong to this split.
  u64 seq_len = 0;
  u64 epochs = 0;
  u64 samples = 0;
  /// If the last epoch is shuffled on its own, how many samples come before it.
  std::optional<u64> early_samples;

  /// The length of the shuffled list of sequences.
  u64 places() const { return sequences.size() * epochs; }

  /// The size of the order's three arrays: where each sample starts (uint64), the shuffled numbers
  /// of the samples (uint32), and the shuffled list of sequences (uint32).
  u64 order_bytes() const { return 12 * samples + 4 * places(); }
};

/// Builds the three arrays that `order_bytes` describes, from the lengths of the split's sequences.
std::shared_ptr<Memory> build_megatron_order(const MegatronShape& shape,
                                             std::span<const u32> lengths, u32 seed);

/// The samples of one Megatron shard, in Megatron's order. Any thread may read it.
class MegatronOrder {
 public:
  MegatronOrder(Corpus corpus, const MegatronShape& shape, const Bytes& arrays);

  const Corpus& corpus() const { return corpus_; }
  u64 size() const { return shape_.samples; }

  /// Adds the pieces of the `item`-th sample, in shuffled order, to the last row of `out`.
  void append(u64 item, Rows& out) const;

 private:
  Corpus corpus_;
  MegatronShape shape_;
  std::unique_ptr<const File> arrays_;
};

/// The sequences of a corpus that is one Megatron shard.
const Sequences& sequences_of(const Corpus& corpus);

}  // namespace tokenfeed

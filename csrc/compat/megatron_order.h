#pragma once

#include <memory>
#include <span>

#include "base/rows.h"
#include "corpus/corpus.h"

namespace tokenfeed {

/// The sizes of one source's order. Samples are seq_len + 1 tokens, and overlap by one.
struct MegatronShape {
  Range sequences;  ///< Of the shard, those in this split.
  u64 seq_len = 0;
  u64 epochs = 0;
  u64 samples = 0;
  /// If the last epoch is shuffled on its own, how many samples come before it.
  std::optional<u64> early_samples;

  u64 places() const { return sequences.size() * epochs; }

  /// Where each sample starts, as uint64; then the shuffled samples and sequences, as uint32.
  u64 order_bytes() const { return 12 * samples + 4 * places(); }
};

/// Megatron's three arrays, given the lengths of the split's sequences.
std::shared_ptr<Memory> build_megatron_order(const MegatronShape& shape,
                                             std::span<const u32> lengths, u32 seed);

/// The samples of one Megatron shard, in Megatron's order. Any thread may read it.
class MegatronOrder {
 public:
  MegatronOrder(Corpus corpus, const MegatronShape& shape, const Bytes& arrays);

  const Corpus& corpus() const { return corpus_; }
  u64 size() const { return shape_.samples; }

  /// Adds the pieces of an item to the last row.
  void append(u64 item, Rows& out) const;

 private:
  Corpus corpus_;
  MegatronShape shape_;
  std::unique_ptr<const File> arrays_;
};

/// The sequences of a corpus that is one Megatron shard.
const Sequences& sequences_of(const Corpus& corpus);

}  // namespace tokenfeed

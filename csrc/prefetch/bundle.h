#pragma once

#include <exception>
#include <vector>

#include "corpus/excerpt.h"
#include "fill/builder.h"

namespace tokenfeed {

/// The plans of some consecutive batches, with an excerpt of all that they read. Once it is made,
/// any thread can fill those batches, and none touches a file for it.
class Bundle {
 public:
  /// Plans batches until they take `most_bytes`, but at least one, and gathers their tokens.
  Bundle(Batcher& batcher, const std::vector<Corpus>& corpora, const FillSpec& spec,
         u64 most_bytes);

  u64 size() const { return plans_.size(); }
  /// What it counts towards `most_bytes`: its memory, but with many files less for the excerpt.
  u64 bytes() const { return bytes_; }

  /// Whether no batch follows: because the rows have ended, or because of `error`.
  bool is_last() const { return is_last_; }
  std::exception_ptr error() const { return error_; }

  /// Whether some row is read from a block, which stays in memory while this bundle lives.
  bool has_blocks() const { return own_.has_blocks; }

  Counts fill(u64 index, BatchBuilder& builder, std::byte* buffer) const;

 private:
  struct Gatherer {
    Gatherer(const std::vector<Corpus>& all, Reads reads)
        : corpora(all), excerpt(reads), groups(all.size()) {}
    /// Adds the rows to the excerpt, and makes them read from it, unless they have that of a block.
    void add(Rows& rows);

    const std::vector<Corpus>& corpora;
    Excerpt excerpt;
    std::vector<std::optional<u32>> groups;  ///< Each source's latest.
    u64 last_end = 0;                        ///< Of the latest row.
    bool has_blocks = false;
  };

  void plan(Batcher& batcher, const FillSpec& spec, u64 most_bytes);

  std::vector<BatchPlan> plans_;
  u64 bytes_ = 0;
  Gatherer own_;
  Gatherer others_;  ///< Of the other ranks' rows, if their losses are counted.
  bool is_last_ = false;
  std::exception_ptr error_;
};

}  // namespace tokenfeed

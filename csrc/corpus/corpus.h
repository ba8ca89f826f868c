#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/numbers.h"
#include "corpus/exclusions.h"
#include "corpus/extent.h"
#include "corpus/selection.h"
#include "simd/kernels.h"

namespace tokenfeed {

/// Whether a shard that has not been opened yet is opened, which takes a read. As it is listed, it
/// tells only its path and its size.
enum class Look { kOpened, kAsListed };

/// Shards as one stream of tokens, or a slice of that, or a selection from such a slice. It never
/// changes, so any thread may read it, and copies share the files.
class Corpus {
 public:
  Corpus(const std::vector<ShardSource>& sources, const ShardOptions& options);

  Corpus slice(Range tokens) const;
  /// These extracts of this corpus, one after the other. `are_single` has each one's
  /// `is_one_document`, or is empty.
  Corpus select(std::span<const Range> extracts, std::span<const bool> are_single = {}) const;
  /// Null unless this was made by `select`.
  const Selection* selection() const { return selection_.get(); }
  /// The slice from which this was selected, or else this itself; without exclusions.
  Corpus base() const;
  /// Where `base()` lies in `whole()`.
  Range range() const { return range_; }
  /// All of the shards, even if this is a slice or a selection.
  Corpus whole() const;

  /// In `base()`, the tokens that follow one another as they do here, from `position` on.
  Range in_base(u64 position) const {
    return selection_ ? selection_->rest_from(position) : Range{position, size()};
  }

  /// Calls `fn(Range)` for each stretch of `base()` that `tokens` is made of, in order.
  template <class Fn>
  void for_each_in_base(Range tokens, Fn&& fn) const {
    while (tokens.size() > 0) {
      Range part = in_base(tokens.begin);
      part.end = std::min(part.end, part.begin + tokens.size());
      fn(part);
      tokens.begin += part.size();
    }
  }

  /// From now on it reads only from these copies, which are in order and must outlive it.
  void read_from(std::span<const Copy> copies) { copies_ = copies; }
  bool has_copies() const { return !copies_.empty(); }

  /// This corpus, with those tokens excluded too. They can still be read; see `RowCutter`.
  Corpus without(std::vector<Range> tokens) const;
  /// Null unless this, or a corpus that it is a part of, was made by `without`.
  const Exclusions* exclusions() const { return exclusions_.get(); }

  /// The first run of excluded tokens among `tokens`; or an empty range at their end.
  Range first_excluded(Range tokens) const {
    if (exclusions_ == nullptr) return {tokens.end, tokens.end};
    const Range next = exclusions_->next(tokens.begin);
    const auto inside = [&](u64 at) { return std::clamp(at, tokens.begin, tokens.end); };
    return {inside(next.begin), inside(next.end)};
  }
  u64 count_excluded(Range tokens) const;

  u64 size() const { return selection_ ? selection_->num_tokens() : range_.size(); }
  TokenType type() const { return files_->type; }
  const Kernels& kernels() const { return files_->kernels; }
  const Vocabulary& vocabulary() const { return files_->vocabulary; }
  const std::vector<Shard>& shards() const { return files_->shards; }

  /// Whether every shard that has tokens has stored boundaries, and whether any has.
  bool all_boundaries_stored() const { return files_->all_stored; }
  bool any_boundaries_stored() const { return files_->any_stored; }

  /// Whether every shard that has tokens `is_local`, and whether any `may_stall`, `is_distant` or
  /// `is_remote`; see `File`.
  bool is_local() const { return files_->local; }
  bool may_stall() const { return files_->may_stall; }
  bool is_distant() const { return files_->distant; }
  bool is_remote() const { return files_->remote; }

  /// Calls `read(i)` for each i below `count`: many at once if the corpus is distant, and otherwise
  /// in order.
  void read_each(u64 count, const std::function<void(u64)>& read) const;

  bool has_weights() const { return files_->any_weights; }
  bool has_pairs() const { return files_->pairs; }
  bool has_logps() const { return files_->logps; }

  /// From a token on, those that follow it both in this corpus and in its shard.
  Extent locate(u64 position, Look look = Look::kOpened) const;

  /// The first of these tokens of `base()` that lie in one shard, which is as it is listed.
  Extent locate_in_base(Range tokens) const;

  /// Calls `fn(const Extent&)` for each stretch of a shard that `tokens` is made of.
  template <Look look = Look::kOpened, class Fn>
  void for_each_extent(Range tokens, Fn&& fn) const {
    while (tokens.size() > 0) {
      Extent extent = locate(tokens.begin, look);
      extent.tokens.end = std::min(extent.tokens.end, extent.tokens.begin + tokens.size());
      fn(extent);
      tokens.begin += extent.tokens.size();
    }
  }

  /// Calls `fn(const std::byte*)` once, with all the tokens. They are copied to `scratch` only if
  /// they are not one extent, or are not in memory.
  template <class Fn>
  void visit(Range tokens, Scratch& scratch, Fn&& fn) const {
    const Extent first = locate(tokens.begin);
    if (tokens.size() <= first.tokens.size()) {
      first.visit({first.tokens.begin, first.tokens.begin + tokens.size()}, scratch, fn);
    } else {
      std::byte* copy = scratch.reserve(tokens.size() * type().width);
      read(tokens, copy);
      fn(static_cast<const std::byte*>(copy));
    }
  }

  void read(Range tokens, std::byte* out) const;

  /// False, without a read, if there is no `id`.
  bool has_id_at(u64 position, std::optional<u64> id) const;

  /// The tokens' loss weights, which are 1 in shards that store none.
  void read_weights(Range tokens, Scratch& scratch, float* out) const;

  /// Replaces `pairs` with the preference pairs that start in `tokens`.
  void find_pairs(Range tokens, std::vector<Pair>& pairs) const;

 private:
  /// The shards, and what is true of them all together.
  struct Files {
    std::vector<Shard> shards;
    Ends ends{};  ///< The position after each shard.
    TokenType type;
    Kernels kernels;
    Vocabulary vocabulary;
    bool all_stored = true;
    bool any_stored = false;
    bool local = true;
    bool may_stall = false;
    bool distant = false;
    bool remote = false;
    bool any_weights = false;
    bool pairs = false;
    bool logps = false;
  };

  /// The exclusions of a corpus that is made of these parts of this one.
  std::shared_ptr<const Exclusions> exclusions_in(std::span<const Range> parts) const;

  std::shared_ptr<const Files> files_;
  Range range_;
  std::shared_ptr<const Selection> selection_;
  std::shared_ptr<const Exclusions> exclusions_;
  std::span<const Copy> copies_;
};

/// A hash of a few samples of the corpus: their tokens, any stored weights and pairs, and if
/// `with_edges` the edges of their documents. It does not depend on which files hold the tokens, or
/// on how wide they are. Checkpoints keep this hash, so the way it is computed may never change.
u64 fingerprint(const Corpus& corpus, bool with_edges);

}  // namespace tokenfeed

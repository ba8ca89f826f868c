#pragma once

#include <vector>

#include "base/ends.h"
#include "base/hash.h"

namespace tokenfeed {

/// Consecutive documents of a corpus.
struct Extract {
  Range tokens;
  /// If true, no search for edges within it is needed. False is always right.
  bool is_one_document = false;
};

/// The documents that `Corpus.select` has chosen of another corpus, its base, as a list of
/// extracts.
///
/// Say the base has `a a b c c d`, with a letter for each document. Choosing c, d and a gives the
/// extracts [3, 6) and [0, 2), and so the tokens `c c d a a`. An extract takes at most 25 bytes.
class Selection {
 public:
  /// `list(add)` calls `add(extract)` for each extract, in order. Those that touch are joined.
  /// There are about `count`.
  template <class Fn>
  Selection(u64 count, Fn&& list) : begins_(table_for(count)) {
    std::vector<u64> ends = table_for(count);
    u64 size = 0, reached = kUnlimited;
    list([&](const Extract& extract) {
      if (extract.tokens.size() == 0) return;
      size += extract.tokens.size();
      if (extract.tokens.begin == reached) {
        ends.back() = size;
        is_one_document_.back() = false;
      } else {
        is_in_order_ &= ends.empty() || extract.tokens.begin > reached;
        begins_.push_back(extract.tokens.begin);
        ends.push_back(size);
        is_one_document_.push_back(extract.is_one_document);
      }
      reached = extract.tokens.end;
    });
    begins_.shrink_to_fit();
    ends.shrink_to_fit();
    ends_ = Ends(std::move(ends));
  }

  u64 num_tokens() const { return ends_.last(); }
  u64 size() const { return ends_.size(); }

  /// Whether each extract lies after the one before it in the base, so that none is a repeat.
  bool is_in_order() const { return is_in_order_; }

  /// The index of the extract that holds a token of the selection.
  u64 index_at(u64 position) const { return ends_.first_above(position); }
  /// Where extract `i` is in the selection.
  Range positions(u64 i) const { return {ends_.before(i), ends_[i]}; }
  Extract operator[](u64 i) const {
    return {{begins_[i], begins_[i] + positions(i).size()}, is_one_document_[i]};
  }

  /// In the base, the tokens from that token of the selection to the end of its extract.
  Range rest_from(u64 position) const {
    const u64 i = index_at(position);
    const Range own = positions(i);
    return {begins_[i] + (position - own.begin), begins_[i] + own.size()};
  }

  /// Checkpoints keep this hash, so the way it is computed may never change.
  u64 hash() const {
    u64 sum = 0;  // The ends tell the order.
    for (u64 i = 0; i < size(); ++i) sum += mix(mix(begins_[i]) + ends_[i]);
    return sum;
  }

 private:
  std::vector<u64> begins_;  ///< In the base.
  Ends ends_;                ///< In the selection.
  std::vector<bool> is_one_document_;
  bool is_in_order_ = true;
};

}  // namespace tokenfeed

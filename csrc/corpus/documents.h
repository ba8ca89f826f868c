#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "corpus/boundaries.h"
#include "corpus/corpus.h"

namespace tokenfeed {

/// Finds the whole documents around any position in a corpus that has documents. Several threads
/// may use it at once.
class DocumentFinder {
 public:
  explicit DocumentFinder(Corpus corpus) : corpus_(std::move(corpus)) {}

  /// The edges of all documents that overlap `tokens`, which must not be empty.
  /// With documents [0, 3), [3, 7) and [7, 9), the tokens [2, 5) give the edges 0, 3 and 7.
  std::vector<u64> edges_around(Range tokens);

  /// Asks the kernel to start reading what `edges_around(tokens)` will need, so that the disk can
  /// work on many ranges at once.
  void expect(Range tokens) const;

 private:
  Range search(u64 position);
  u64 search_edge(u64 position, bool forward);

  Corpus corpus_;
  std::mutex mutex_;
  /// The long documents met so far, as a map from each one's end to its start. Without it, every
  /// chunk of such a document would search the whole document again.
  std::map<u64, u64> long_documents_;
};

/// Finds a document by its number. The constructor makes one pass over the corpus, and keeps only
/// how many documents start in each span of `kSpanTokens` tokens. A look-up then searches one
/// span.
class DocumentTable {
 public:
  explicit DocumentTable(Corpus corpus);

  const Corpus& corpus() const { return corpus_; }
  u64 size() const { return started_.last(); }
  /// Where each of these documents starts; the number `size()` gives the corpus's end. It takes at
  /// most one pass, whatever their order.
  std::vector<u64> starts(std::vector<u64> numbers) const;
  /// Where each document ends.
  std::vector<u64> ends() const;
  /// The number of the document that holds a token.
  u64 number_at(u64 position) const;

 private:
  /// The tokens of these spans.
  Range tokens_of(Range spans) const;
  u64 span_of(u64 number) const { return started_.first_above(std::min(number, size() - 1)); }
  /// Where the documents that start in these spans do so, and then where the last of them ends.
  std::vector<u64> edges_in(Range spans, DocumentFinder& finder) const;

  Corpus corpus_;
  Ends started_;  ///< For each span, how many documents start before its end.
};

}  // namespace tokenfeed

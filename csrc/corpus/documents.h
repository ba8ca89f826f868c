#pragma once

#include <map>
#include <vector>

#include "corpus/boundaries.h"
#include "corpus/corpus.h"

namespace tokenfeed {

/// Finds whole documents around any place in a corpus that has them. For one thread.
class DocumentFinder {
 public:
  explicit DocumentFinder(Corpus corpus) : corpus_(std::move(corpus)) {}

  /// The edges of all documents that hold some of `tokens`, from the first's start to the last's
  /// end. `tokens` is not empty.
  std::vector<u64> edges_around(Range tokens);

  /// Says that `edges_around` will be asked soon, so that the disk can work on many at once.
  void expect(Range tokens) const;

  Range document_at(u64 position);

 private:
  Range search(u64 position);
  u64 search_edge(u64 position, bool forward);

  Corpus corpus_;
  Scratch scratch_;
  /// End to start of the long documents met so far. Each chunk of one would search all of it again.
  std::map<u64, u64> long_documents_;
};

/// Numbers the documents. Making it takes one pass, and it keeps a count per span of tokens.
class DocumentTable {
 public:
  explicit DocumentTable(Corpus corpus);

  u64 size() const { return started_before_.back(); }
  Range document(u64 number) const;

 private:
  Range span(u64 index) const;

  Corpus corpus_;
  std::vector<u64> started_before_;
};

}  // namespace tokenfeed

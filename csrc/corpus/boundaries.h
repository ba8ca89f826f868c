#pragma once

#include <string>
#include <vector>

#include "corpus/corpus.h"

// Finds where documents start. A shard that stores boundaries is taken at its word. In any other
// shard, a document starts after each EOS or, if the corpus has only a BOS id, at each BOS. That id
// is the corpus's delimiter.
//
// If one id is both BOS and EOS, a document that starts with it doesn't end there: `9 5 9 9 7 9` is
// `9 5 9` and `9 7 9`.
//
// A selection has the documents that were chosen, even one that lacks its delimiter.
namespace tokenfeed {

/// No scan goes further than this in search of a delimiter.
inline constexpr u64 kLongestScan = u64{1} << 26;

/// How the corpus's documents are found, as text: "stored", "eos_id=2", "none" and so on.
std::string boundary_rule(const Corpus& corpus);

bool has_documents(const Corpus& corpus);

/// How many tokens before a delimiter can decide whether it ends a document.
u64 look_back(const Corpus& corpus);

/// Throws unless the corpus stores its boundaries, or has a delimiter that occurs in it. `purpose`
/// tells the error what needs documents, such as "isolate=True".
void require_documents(const Corpus& corpus, std::string_view purpose);

[[noreturn]] void throw_missing_delimiter(const Corpus& corpus, Range searched);

/// Replaces `edges` with the edges in `range`, in order. An edge is a position at which one
/// document ends and the next starts. The corpus's start and its end are edges too, and `range` may
/// reach past the end.
void find_edges(const Corpus& corpus, Range range, Scratch& scratch, std::vector<u64>& edges);

/// Throws if `edge` came from the index of a shard behind a URL, and is not in the tokens beside
/// it. `corpus` is an excerpt of those. Such an index was matched with only the shard's size and a
/// sample.
void confirm_indexed_edge(const Corpus& corpus, u64 edge);

/// Asks the kernel to start reading the tokens that `find_edges` would scan.
void will_find_edges(const Corpus& corpus, Range range);

}  // namespace tokenfeed

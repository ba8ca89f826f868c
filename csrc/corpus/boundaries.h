#pragma once

#include <string>
#include <vector>

#include "corpus/corpus.h"

// Where documents start. Stored boundaries win; in other shards a document starts after each EOS
// or, if there is only a BOS id, at each BOS.
namespace tokenfeed {

/// No scan goes further than this in search of a delimiter.
inline constexpr u64 kLongestScan = u64{1} << 26;

/// "stored", "eos_id=2", "none" and so on.
std::string boundary_rule(const Corpus& corpus);

bool has_documents(const Corpus& corpus);

/// Throws unless the corpus has documents and its delimiter occurs. `purpose` is what needs them.
void require_documents(const Corpus& corpus, std::string_view purpose);

[[noreturn]] void throw_missing_delimiter(const Corpus& corpus, Range searched);

/// Replaces `edges` with the positions in `range` at which one document ends and the next starts,
/// in order. The corpus's first position and its end count, and `range` may reach past the end.
void find_edges(const Corpus& corpus, Range range, Scratch& scratch, std::vector<u64>& edges);

/// Asks the kernel to start reading the tokens that `find_edges` would scan.
void will_find_edges(const Corpus& corpus, Range range);

}  // namespace tokenfeed

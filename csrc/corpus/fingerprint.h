#pragma once

#include "corpus/corpus.h"

namespace tokenfeed {

/// A hash of a few samples of the corpus: their tokens, any stored weights and pairs, and if
/// `with_edges` the edges of their documents. It does not depend on which files hold the tokens, or
/// on how wide they are. Checkpoints keep this hash, so the way it is computed may never change.
u64 fingerprint(const Corpus& corpus, bool with_edges);

}  // namespace tokenfeed

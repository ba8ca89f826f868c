#pragma once

#include "corpus/corpus.h"

namespace tokenfeed {

/// A hash of the tokens, and what is stored with them, at a few fixed places, whatever files hold
/// them and however wide they are. Checkpoints keep it, so it may never change.
u64 fingerprint(const Corpus& corpus);

}  // namespace tokenfeed

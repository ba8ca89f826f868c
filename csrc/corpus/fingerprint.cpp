#include "corpus/fingerprint.h"

#include "base/hash.h"
#include "corpus/boundaries.h"

namespace tokenfeed {

u64 fingerprint(const Corpus& corpus) {
  constexpr u64 kSamples = 16;
  constexpr u64 kSampleTokens = 256;
  const u64 length = std::min(corpus.size(), kSampleTokens);
  Key hash;
  Scratch scratch;
  std::vector<i64> ids(length);
  std::vector<u64> edges;
  for (u64 i = 0; i < kSamples && length > 0; ++i) {
    const auto first = static_cast<u64>(u128{corpus.size() - length} * i / (kSamples - 1));
    const Range sample{first, first + length};
    corpus.visit(sample, scratch, [&](const std::byte* tokens) {
      corpus.kernels().widen(tokens, length, ids.data());
    });
    for (const i64 id : ids) hash = hash.with(static_cast<u64>(id));
    if (corpus.all_boundaries_stored()) {
      find_edges(corpus, sample, scratch, edges);
      for (const u64 edge : edges) hash = hash.with(edge);
    }
  }
  return hash.bits(0);
}

}  // namespace tokenfeed

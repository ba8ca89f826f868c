#include "corpus/fingerprint.h"

#include "base/hash.h"
#include "corpus/boundaries.h"

namespace tokenfeed {

u64 fingerprint(const Corpus& corpus, bool with_edges) {
  constexpr u64 kSamples = 16;
  constexpr u64 kSampleTokens = 256;
  const u64 length = std::min(corpus.size(), kSampleTokens);
  Key hash;
  Scratch scratch;
  std::vector<i64> ids(length);
  std::vector<u64> edges;
  std::vector<float> weights(length);
  std::vector<Pair> pairs;
  for (u64 i = 0; i < kSamples && length > 0; ++i) {
    const auto first = static_cast<u64>(u128{corpus.size() - length} * i / (kSamples - 1));
    const Range sample{first, first + length};
    corpus.visit(sample, scratch, [&](const std::byte* tokens) {
      corpus.kernels().widen(tokens, length, ids.data());
    });
    for (const i64 id : ids) hash = hash.with(static_cast<u64>(id));
    if (with_edges) {
      find_edges(corpus, sample, scratch, edges);
      for (const u64 edge : edges) hash = hash.with(edge);
    }
    corpus.read_weights(sample, scratch, weights.data());
    for (u64 at = 0; at < length; ++at) {
      if (weights[at] != 1) hash = hash.with(at).with(std::bit_cast<u32>(weights[at]));
    }
    if (corpus.has_pairs()) corpus.find_pairs(sample, pairs);
    for (const Pair& pair : pairs) hash = hash.with(pair.lengths[0]).with(pair.prompt_length);
  }
  return hash.bits(0);
}

}  // namespace tokenfeed

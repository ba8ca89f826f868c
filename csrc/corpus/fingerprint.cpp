#include "base/hash.h"
#include "corpus/boundaries.h"
#include "corpus/corpus.h"

namespace tokenfeed {
namespace {

/// The numbers that stand for these tokens in the hash.
std::vector<u64> describe(const Corpus& corpus, Range sample, bool with_edges) {
  Scratch scratch;
  std::vector<u64> numbers(sample.size()), edges;
  corpus.visit(sample, scratch, [&](const std::byte* tokens) {
    corpus.kernels().widen(tokens, sample.size(), reinterpret_cast<i64*>(numbers.data()));
  });
  if (with_edges) find_edges(corpus, sample, scratch, edges);
  numbers.insert(numbers.end(), edges.begin(), edges.end());
  std::vector<float> weights(sample.size());
  corpus.read_weights(sample, scratch, weights.data());
  for (u64 at = 0; at < sample.size(); ++at) {
    if (weights[at] != 1) numbers.insert(numbers.end(), {at, std::bit_cast<u32>(weights[at])});
  }
  std::vector<Pair> pairs;
  if (corpus.has_pairs()) corpus.find_pairs(sample, pairs);
  for (const Pair& pair : pairs)
    numbers.insert(numbers.end(), {pair.lengths[0], pair.prompt_length});
  return numbers;
}

}  // namespace

u64 fingerprint(const Corpus& corpus, bool with_edges) {
  constexpr u64 kSamples = 16;
  constexpr u64 kSampleTokens = 256;
  const u64 length = std::min(corpus.size(), kSampleTokens);
  std::vector<std::vector<u64>> samples(length > 0 ? kSamples : 0);
  corpus.read_each(samples.size(), [&](u64 i) {
    const auto first = static_cast<u64>(u128{corpus.size() - length} * i / (kSamples - 1));
    samples[i] = describe(corpus, {first, first + length}, with_edges);
  });
  Key hash;
  for (const std::vector<u64>& numbers : samples) {
    for (const u64 number : numbers) hash = hash.with(number);
  }
  return hash.bits(0);
}

}  // namespace tokenfeed

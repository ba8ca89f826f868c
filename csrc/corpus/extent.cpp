#include "corpus/extent.h"

#include <algorithm>

namespace tokenfeed {

void Extent::read(std::byte* out) const {
  if (copy == nullptr) return shard.file->read(shard.bytes_of(tokens), out);
  std::memcpy(out, copied_ids(tokens.begin), shard.bytes_of(tokens).size());
}

void Extent::read_weights(Scratch& scratch, float* out) const {
  const WeightColumn* const column = shard.weights.get();
  const auto decode = [&](const std::byte* bytes) { column->decode(tokens, bytes, out); };
  if (column == nullptr) {
    std::fill_n(out, tokens.size(), 1.0f);
  } else if (copy == nullptr) {
    column->file().visit(column->bytes_of(tokens), scratch, decode);
  } else {
    decode(copy->weights + column->bytes_of({copy->tokens.begin, tokens.begin}).size());
  }
}

void Extent::find_pairs(std::vector<Pair>& pairs) const {
  if (copy == nullptr) return shard.pairs->find(tokens, base(), pairs);
  const std::vector<Pair>& copied = copy->rest->pairs;
  auto pair = std::ranges::lower_bound(copied, tokens.begin, {}, &Pair::start);
  for (; pair != copied.end() && pair->start < tokens.end; ++pair) {
    pairs.emplace_back(*pair).start += base();
  }
}

void Extent::find_starts(std::vector<u64>& starts) const {
  if (copy != nullptr) return find_copied(0, starts);
  shard.layout.boundaries->find_starts(tokens, base(), starts);
}

bool Extent::find_delimiters(u64 shift, std::vector<u64>& found) const {
  if (copy != nullptr ? copy->ids != nullptr : shard.delimiters == nullptr) return false;
  copy != nullptr ? find_copied(shift, found)
                  : shard.delimiters->find(tokens, base() + shift, found);
  return true;
}

void Extent::find_copied(u64 shift, std::vector<u64>& found) const {
  if (copy->rest == nullptr) throw std::logic_error("an excerpt lacks the boundaries");
  const std::vector<u64>& copied = copy->rest->positions;
  auto at = std::ranges::lower_bound(copied, tokens.begin);
  for (; at != copied.end() && *at < tokens.end; ++at) found.push_back(base() + *at + shift);
}

}  // namespace tokenfeed

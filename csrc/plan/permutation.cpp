#include "plan/permutation.h"

#include <numeric>

namespace tokenfeed {
namespace {

constexpr u64 kLargestTable = 4096;
constexpr u64 kRoundPairs = 3;

}  // namespace

Permutation::Permutation(u64 size, Key key) : size_(size), key_(key) {
  if (size > kLargestTable) return;
  table_.resize(size);
  std::iota(table_.begin(), table_.end(), u16{0});
  shuffle(std::span(table_), key);
}

u64 Permutation::operator()(u64 index) const {
  if (size_ <= kLargestTable) return table_[index];
  // `encrypt` permutes the numbers below the next power of two, so a result may be too large. It is
  // then encrypted again ("cycle walking"). More than half of those numbers are in range.
  do {
    index = encrypt(index);
  } while (index >= size_);
  return index;
}

u64 Permutation::encrypt(u64 value) const {
  const auto bits = static_cast<u64>(std::bit_width(size_ - 1));
  const u64 low_bits = bits / 2;
  const u64 low_mask = (u64{1} << low_bits) - 1;
  const u64 high_mask = (u64{1} << (bits - low_bits)) - 1;
  u64 low = value & low_mask;
  u64 high = value >> low_bits;
  for (u64 round = 0; round < 2 * kRoundPairs; round += 2) {
    high ^= key_.bits(round << 32 | low) & high_mask;
    low ^= key_.bits((round + 1) << 32 | high) & low_mask;
  }
  return high << low_bits | low;
}

}  // namespace tokenfeed

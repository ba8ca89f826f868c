#include "plan/permutation.h"

#include <algorithm>
#include <numeric>

namespace tokenfeed {
namespace {

constexpr u64 kLargestTable = 4096;
constexpr u64 kCipherRounds = 6;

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
    index = encrypt<false>(index);
  } while (index >= size_);
  return index;
}

u64 Permutation::index_of(u64 value) const {
  if (size_ <= kLargestTable)
    return static_cast<u64>(std::ranges::find(table_, value) - table_.begin());
  do {
    value = encrypt<true>(value);
  } while (value >= size_);
  return value;
}

template <bool is_inverse>
u64 Permutation::encrypt(u64 value) const {
  const auto bits = static_cast<u64>(std::bit_width(size_ - 1));
  const u64 low_bits = bits / 2;
  const u64 low_mask = (u64{1} << low_bits) - 1;
  const u64 high_mask = (u64{1} << (bits - low_bits)) - 1;
  u64 low = value & low_mask;
  u64 high = value >> low_bits;
  for (u64 i = 0; i < kCipherRounds; ++i) {
    if (const u64 round = is_inverse ? kCipherRounds - 1 - i : i; round % 2 == 0) {
      high ^= key_.bits(round << 32 | low) & high_mask;
    } else {
      low ^= key_.bits(round << 32 | high) & low_mask;
    }
  }
  return high << low_bits | low;
}

}  // namespace tokenfeed

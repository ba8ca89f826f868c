#pragma once

#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "base/hash.h"

namespace tokenfeed {

/// Fisher-Yates in our own arithmetic: std::shuffle differs between standard libraries.
template <class T>
void shuffle(std::span<T> items, Key key) {
  for (u64 left = items.size(); left > 1; --left) {
    std::swap(items[left - 1], items[below(key.bits(left), left)]);
  }
}

/// A keyed bijection on [0, size). Bounded memory; the same on every platform.
class Permutation {
 public:
  Permutation(u64 size, Key key);
  u64 operator()(u64 index) const;
  /// The inverse: the index that gives `value`.
  u64 index_of(u64 value) const;

 private:
  /// With `is_inverse`, it decrypts.
  template <bool is_inverse>
  u64 encrypt(u64 value) const;

  u64 size_;
  Key key_;
  /// The whole permutation, if the size is small. A Feistel network shuffles few items visibly
  /// unevenly.
  std::vector<u16> table_;
};

/// A new permutation of [0, size) in each epoch; or, without `shuffle`, the plain order.
class EpochOrder {
 public:
  EpochOrder(u64 size, bool shuffle, Key key) : size_(size), shuffle_(shuffle), key_(key) {}

  u64 operator()(u64 epoch, u64 index) {
    if (!shuffle_) return index;
    if (!latest_ || epoch_ != epoch) {
      latest_.emplace(size_, key_.with(epoch));
      epoch_ = epoch;
    }
    return (*latest_)(index);
  }

 private:
  u64 size_;
  bool shuffle_;
  Key key_;
  std::optional<Permutation> latest_;
  u64 epoch_ = 0;  ///< That of `latest_`.
};

}  // namespace tokenfeed

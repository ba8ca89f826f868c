#pragma once

#include <algorithm>
#include <array>

#include "base/numbers.h"
#include "io/file.h"

namespace tokenfeed {

/// Reads an array of `T` in a file: straight from the mapping if there is one, and otherwise
/// through a copy of a few entries at a time. For one thread.
template <class T>
class IndexArray {
 public:
  IndexArray(const File& file, u64 offset, u64 size)
      : file_(file), in_place_(file.in_place()), offset_(offset), size_(size) {}

  T operator[](u64 i) {
    if (in_place_ != nullptr) return load<T>(in_place_ + offset_ + i * sizeof(T));
    if (!held_.contains(i)) hold_from(i);
    return entries_[i - held_.begin];
  }

  /// The first index whose value is at least `value`, or the size. Even if the array is damaged and
  /// out of order, the entry before the result is less than `value`, and the entry at it is not.
  u64 lower_bound(T value) {
    Range open{0, size_};
    while (open.size() > 0) {
      const u64 middle = open.begin + open.size() / 2;
      const bool is_far = in_place_ == nullptr && !held_.contains(middle);
      if (is_far && open.size() <= kHeldEntries - kBehind) {
        hold_from(open.begin);
      } else if ((is_far ? file_.at<T>(offset_ + middle * sizeof(T)) : (*this)[middle]) < value) {
        open.begin = middle + 1;
      } else {
        open.end = middle;
      }
    }
    return open.begin;
  }

 private:
  static constexpr u64 kHeldEntries = 4096 / sizeof(T);
  static constexpr u64 kBehind = 2;  ///< Entries are checked against so many before them.

  void hold_from(u64 i) {
    const u64 first = i - std::min(i, kBehind);
    const u64 end = std::min(first + kHeldEntries, size_);
    held_ = {};
    file_.read(bytes_of({first, end}), reinterpret_cast<std::byte*>(entries_.data()));
    held_ = {first, end};
  }

  Range bytes_of(Range entries) const {
    return {offset_ + entries.begin * sizeof(T), offset_ + entries.end * sizeof(T)};
  }

  const File& file_;
  const std::byte* in_place_;
  u64 offset_;
  u64 size_;
  Range held_;
  std::array<T, kHeldEntries> entries_;
};

}  // namespace tokenfeed

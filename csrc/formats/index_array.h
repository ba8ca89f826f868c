#pragma once

#include <algorithm>

#include "base/numbers.h"
#include "io/file.h"

namespace tokenfeed {

/// Reads an array of `T` in a file: straight from the mapping if there is one, and otherwise
/// through a copy of a few entries at a time. For one thread.
template <class T>
class IndexArray {
 public:
  IndexArray(const File& file, u64 offset, u64 size)
      : file_(file),
        in_place_(file.in_place()),
        offset_(offset),
        size_(size),
        next_count_(file.is_distant() ? kDistantEntries : kPageEntries) {}

  T operator[](u64 i) {
    if (in_place_ != nullptr) return load<T>(in_place_ + offset_ + i * sizeof(T));
    if (!held_.contains(i)) {
      // A walk through the array, in either direction, takes ever more entries with each read.
      const bool is_backwards = i + 1 == held_.begin;
      if (is_backwards || (i == held_.end && i > 0)) {
        next_count_ = std::min(2 * next_count_, kMostEntries);
      }
      hold(i, is_backwards ? next_count_ - 1 - kMargin : kMargin, next_count_);
    }
    return entries_[i - held_.begin];
  }

  /// The first index whose value is at least `value`, or the size. Even if the array is damaged and
  /// out of order, the entry before the result is less than `value`, and the entry at it is not.
  /// `highest` is about the last entry's value, and only speeds the search up.
  u64 lower_bound(u64 value, u64 highest) {
    Range open = file_.is_distant() ? close_in_on(value, highest) : Range{0, size_};
    while (open.size() > 0) {
      const u64 middle = open.begin + open.size() / 2;
      const bool is_far = in_place_ == nullptr && !held_.contains(middle);
      if (is_far && open.size() <= next_count_ - kMargin) {
        hold(open.begin, kMargin, next_count_);
      } else if (u64(is_far ? file_.at<T>(offset_ + middle * sizeof(T)) : (*this)[middle]) <
                 value) {
        open.begin = middle + 1;
      } else {
        open.end = middle;
      }
    }
    return open.begin;
  }

 private:
  static constexpr u64 kPageEntries = 4096 / sizeof(T);
  static constexpr u64 kDistantEntries = 1024;
  static constexpr u64 kMostEntries = 1 << 15;
  static constexpr u64 kMargin = 2;  ///< Entries are checked against so many beside them.

  /// The range in which `lower_bound` is still to search. The values rise about evenly, so a few
  /// reads where `value` is likely to be do the work of twenty that halve the range. Each guess
  /// after the first goes on from the entries just read, at the rate at which they rise.
  Range close_in_on(u64 value, u64 highest) {
    constexpr int kMostGuesses = 4;
    const auto steps = [](u64 rise, u64 entries, u64 their_rise) {
      return static_cast<u64>(
          std::min<u128>(u128{rise} * entries / (u128{their_rise} + 1), 1ull << 62));
    };
    Range open{0, size_};
    u64 guess = steps(value, size_, highest);
    for (int guesses = 0; guesses < kMostGuesses && open.size() > 0; ++guesses) {
      hold(std::clamp(guess, open.begin, open.end - 1), kDistantEntries, 2 * kDistantEntries);
      const u64 first = std::max(held_.begin, open.begin);
      const u64 last = std::min(held_.end, open.end) - 1;
      const Range values{u64((*this)[first]), u64((*this)[last])};
      if (values.begin >= value) {
        open.end = first;
        guess = first - std::min(first, steps(values.begin - value, last - first, values.size()));
      } else if (values.end < value) {
        open.begin = last + 1;
        guess = last + steps(value - values.end, last - first, values.size());
      } else {
        return {first + 1, last};
      }
    }
    return open;
  }

  /// Copies up to `count` entries, of which `before` come before entry `i`.
  void hold(u64 i, u64 before, u64 count) {
    const u64 first = i - std::min(i, before);
    const u64 end = std::min(first + count, size_);
    held_ = {};
    entries_.reset(new T[end - first]);
    file_.read({offset_ + first * sizeof(T), offset_ + end * sizeof(T)},
               reinterpret_cast<std::byte*>(entries_.get()));
    held_ = {first, end};
  }

  const File& file_;
  const std::byte* in_place_;
  u64 offset_;
  u64 size_;
  u64 next_count_;  ///< How many entries the next read copies.
  Range held_;
  std::unique_ptr<T[]> entries_;
};

}  // namespace tokenfeed

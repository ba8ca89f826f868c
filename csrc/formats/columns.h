#pragma once

#include <array>
#include <cmath>
#include <memory>
#include <vector>

#include "formats/parser.h"
#include "io/file.h"

// A column is an array that belongs to a shard's tokens, usually in a companion file. Its size is
// checked when it is opened, and each entry when it is used. Any thread may read it.
namespace tokenfeed {

/// A sorted array of token positions as uint64, such as where documents end.
class PositionColumn {
 public:
  PositionColumn(const Bytes& bytes, IoMode io, u64 num_tokens);

  /// Appends `base` plus each position that lies in `tokens`.
  void find(Range tokens, u64 base, std::vector<u64>& found) const;

  u64 last() const;
  const std::string& path() const { return file_->path(); }

 private:
  std::unique_ptr<const File> file_;
  u64 offset_;
  u64 size_;
  u64 num_tokens_;
};

/// The boundaries of the shard `data`, from `ends`: the position at which each document ends.
std::unique_ptr<const StoredBoundaries> boundaries_from_ends(const Bytes& ends, IoMode io,
                                                             const File& data, u64 num_tokens);

/// A loss weight for each token.
class WeightColumn {
 public:
  enum class Kind { kFlags, kFloats };

  WeightColumn(const Bytes& bytes, Kind kind, IoMode io, const File& data, u64 num_tokens);

  const File& file() const { return *file_; }
  Range bytes_of(Range tokens) const;
  void will_need(Range tokens) const { file_->will_need(bytes_of(tokens)); }

  /// Checks the weights of `tokens`, which `bytes` has as they are stored, and writes them to
  /// `out`.
  void decode(Range tokens, const std::byte* bytes, float* out) const;

 private:
  std::unique_ptr<const File> file_;
  u64 offset_;
  Kind kind_;
};

/// A preference pair, as it is stored: the chosen sequence, then the rejected one.
struct Pair {
  u64 start = 0;
  std::array<u32, 2> lengths{};
  u32 prompt_length = 0;
  u32 unused = 0;
  /// The reference log-probability of each side, or NaN if none are stored.
  std::array<float, 2> logps{};

  u64 size() const { return u64{lengths[0]} + lengths[1]; }
  bool has_logps() const { return !std::isnan(logps[0]); }
  /// What pairs are sorted by.
  explicit operator u64() const { return start; }
};

static_assert(sizeof(Pair) == 32);

/// A shard's preference pairs, sorted by their starts.
class PairColumn {
 public:
  PairColumn(const Bytes& bytes, IoMode io, u64 num_tokens);

  bool has_logps() const { return has_logps_; }

  /// Appends the pairs that start in `tokens`, with `base` added to their starts.
  void find(Range tokens, u64 base, std::vector<Pair>& found) const;

 private:
  std::unique_ptr<const File> file_;
  u64 size_;
  u64 num_tokens_;
  bool has_logps_ = false;
};

}  // namespace tokenfeed

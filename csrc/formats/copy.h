#pragma once

#include <exception>
#include <memory>
#include <span>
#include <vector>

#include "formats/shard.h"

namespace tokenfeed {

/// What will be read of some tokens, besides their loss weights and preference pairs.
struct Reads {
  bool ids = true;
  bool boundaries = false;

  bool operator==(const Reads&) const = default;
};

/// Consecutive tokens of a shard in memory, with all that the shard stores about them.
struct Copy {
  /// What most copies lack.
  struct Rest {
    /// Where documents start; or where the delimiters are, if the shard stores no boundaries.
    std::vector<u64> positions;
    std::vector<Pair> pairs;
    std::exception_ptr error;  ///< Why the copy could not be made.
  };

  const Shard* shard;
  Range tokens;                  ///< Counted from the start of the shard.
  u64 end;                       ///< Where they end among the tokens of all the shards.
  std::byte* ids = nullptr;      ///< In their stored type. Null if they are not needed.
  std::byte* weights = nullptr;  ///< Likewise.
  std::unique_ptr<Rest> rest = nullptr;

  /// How much memory `ids` and `weights` must be given before `gather`. It takes no read.
  u64 ids_bytes(Reads reads) const;
  u64 weights_bytes() const;
};

/// Fills the copies, and then checks once that each of their files is unchanged. A copy whose files
/// fail gets that `error`, and the result is then false. `is_local` is as in `Hints`.
bool gather(std::span<Copy* const> copies, Reads reads, bool is_local);

}  // namespace tokenfeed

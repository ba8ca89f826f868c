#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/columns.h"
#include "formats/parser.h"
#include "io/file.h"

namespace tokenfeed {

/// The user's options, which apply to all the shards of a corpus.
struct ShardOptions {
  std::optional<std::string> parser;  ///< For shards that name none of their own.
  /// Needed for a shard without a header. If there is a header, it must agree.
  std::optional<TokenType> type;
  Vocabulary vocabulary;
  IoMode io = IoMode::kAuto;
};

/// One file of tokens, with its companions.
struct Shard {
  /// What a shard needs if it is opened only at its first use; see `open_shards`.
  struct Unopened {
    ~Unopened() { delete opened; }
    /// The validated shard. Throws unless it is as `assumed`.
    const Shard& open(const Layout& assumed) const;

    ShardSource source;
    ShardOptions options;
    const Shard& model;  ///< The shard that this one is taken to be like.
    mutable std::atomic<const Shard*> opened = nullptr;
  };

  std::shared_ptr<const File> file;
  std::string_view format;
  Layout layout;
  std::unique_ptr<const WeightColumn> weights = nullptr;
  std::unique_ptr<const PairColumn> pairs = nullptr;
  std::unique_ptr<const PositionColumn> delimiters = nullptr;
  bool may_stall = false;   ///< Whether its file or any companion may.
  bool is_distant = false;  ///< Whether its file or any companion is.
  /// If set, this shard has no boundaries or columns, and nothing may be read from it.
  std::unique_ptr<const Unopened> unopened = nullptr;

  const Shard& opened() const { return unopened ? unopened->open(layout) : *this; }
  /// A shard that has the same kinds of boundaries and columns. Finding it takes no read.
  const Shard& kind() const { return unopened ? unopened->model : *this; }
  /// Text such as "documents" or "preference pairs".
  std::string_view contents() const;

  Range bytes_of(Range tokens) const {
    return {layout.data_offset + tokens.begin * layout.type.width,
            layout.data_offset + tokens.end * layout.type.width};
  }
};

/// Opens and validates a shard. `is_suspect` is as in `Probe`.
Shard open_shard(const ShardSource& source, const ShardOptions& options, bool is_suspect);

/// Up to so many shards behind URLs are all opened at once.
inline constexpr u64 kFewShards = 16;

/// Opens and validates the shards. But every rank does that, so of many shards behind URLs, only
/// the first of each kind is read. The others are taken to be like it, which gives their tokens
/// from their sizes, and are validated at their first use.
std::vector<Shard> open_shards(const std::vector<ShardSource>& sources,
                               const ShardOptions& options);

}  // namespace tokenfeed

#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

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
    virtual ~Unopened() = default;
    /// The shard that this one is taken to be like.
    virtual const Shard& model() const = 0;
    /// The validated shard. Throws unless it is as `assumed`.
    virtual const Shard& open(const Layout& assumed) const = 0;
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
  /// The tokens that may be read. Only an excerpt has fewer than all.
  Range readable{0, layout.num_tokens};

  const Shard& opened() const { return unopened ? unopened->open(layout) : *this; }
  /// A shard that has the same kinds of boundaries and columns. Finding it takes no read.
  const Shard& kind() const { return unopened ? unopened->model() : *this; }
  /// Text such as "documents" or "preference pairs".
  std::string_view contents() const;

  Range bytes_of(Range tokens) const {
    return {layout.data_offset + tokens.begin * layout.type.width,
            layout.data_offset + tokens.end * layout.type.width};
  }
};

/// Opens and validates a shard. `is_suspect` is as in `Probe`.
Shard open_shard(const ShardSource& source, const ShardOptions& options, bool is_suspect);

}  // namespace tokenfeed

#pragma once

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

/// One validated file of tokens.
struct Shard {
  std::unique_ptr<const File> file;
  std::string_view format;
  Layout layout;
  std::unique_ptr<const WeightColumn> weights = nullptr;
  std::unique_ptr<const PairColumn> pairs = nullptr;
  std::unique_ptr<const PositionColumn> delimiters = nullptr;
  bool may_stall = false;  ///< Whether its file or any companion may.

  Range bytes_of(Range tokens) const {
    return {layout.data_offset + tokens.begin * layout.type.width,
            layout.data_offset + tokens.end * layout.type.width};
  }
};

std::vector<Shard> open_shards(const std::vector<ShardSource>& sources,
                               const ShardOptions& options);

}  // namespace tokenfeed

#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/columns.h"
#include "formats/format.h"
#include "io/file.h"

namespace tokenfeed {

/// What the user says of all shards.
struct ShardOptions {
  std::optional<std::string> format;  ///< Recognised from content if absent.
  std::optional<TokenType> type;      ///< Needed without a header, and a check with one.
  Vocabulary vocabulary;
  IoMode io = IoMode::kAuto;
};

/// A shard, and what the files around it say of it.
struct ShardSource {
  Bytes tokens;
  std::optional<std::string> format = {};
  std::optional<TokenType> type = {};
  std::optional<Bytes> ends = {};     ///< Of its documents.
  std::optional<Bytes> mask = {};     ///< A byte for each token: 1 if it has loss.
  std::optional<Bytes> weights = {};  ///< A float for each token.
  std::optional<Bytes> pairs = {};
  /// Where a scan found the corpus's delimiter, when the shard was read as so many tokens.
  std::optional<std::pair<Bytes, u64>> delimiters = {};
};

/// One validated file of tokens.
struct Shard {
  std::unique_ptr<const File> file;
  std::string_view format;
  Layout layout;
  bool is_guess = false;  ///< It is read as bare tokens only because nothing says otherwise.
  std::unique_ptr<const WeightColumn> weights = nullptr;
  std::unique_ptr<const PairColumn> pairs = nullptr;
  std::unique_ptr<const PositionColumn> delimiters = nullptr;

  Range bytes_of(Range tokens) const {
    return {layout.data_offset + tokens.begin * layout.type.width,
            layout.data_offset + tokens.end * layout.type.width};
  }
};

std::vector<Shard> open_shards(const std::vector<ShardSource>& sources,
                               const ShardOptions& options);

}  // namespace tokenfeed

#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/format.h"
#include "io/file.h"

namespace tokenfeed {

struct ShardOptions {
  std::optional<std::string> format;  ///< Recognised from content if absent.
  std::optional<TokenType> type;      ///< Needed without a header, and a check with one.
  IoMode io = IoMode::kAuto;
};

/// One validated file of tokens.
struct Shard {
  std::unique_ptr<const File> file;
  std::string_view format;
  Layout layout;

  Range bytes_of(Range tokens) const {
    return {layout.data_offset + tokens.begin * layout.type.width,
            layout.data_offset + tokens.end * layout.type.width};
  }
};

std::vector<Shard> open_shards(const std::vector<std::string>& paths, const ShardOptions& options);

}  // namespace tokenfeed

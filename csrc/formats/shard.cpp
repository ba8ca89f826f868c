#include "formats/shard.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/interrupt.h"

namespace tokenfeed {
namespace {

// In the order in which they are tried.
const Format* const kFormats[] = {&kMegatron, &kLlmc, &kNpy, &kRaw};

const Format& format_named(std::string_view name) {
  std::string names;
  for (const Format* format : kFormats) {
    if (format->name == name) return *format;
    names += message("'", format->name, "', ");
  }
  throw ConfigError("format must be ", names, "or None to recognise it, not '", name, "'.");
}

const Format& recognise(const Probe& probe) {
  for (const Format* format : kFormats) {
    if (format->recognises(probe)) return *format;
  }
  refuse_foreign(probe);
  return kRaw;
}

Shard open_shard(const std::string& path, const ShardOptions& options) {
  const Descriptor opened(path);
  auto file = std::make_unique<const File>(opened, options.io);
  // Not through the mapping, where a fault makes the kernel read far more than a header.
  std::string head(std::min<u64>(file->size(), 4096), '\0');
  opened.read(0, head.size(), reinterpret_cast<std::byte*>(head.data()));
  const Probe probe{*file, head, options.type, options.io};
  const Format& format = options.format ? format_named(*options.format) : recognise(probe);
  if (file->size() == 0 && &format == &kRaw) {
    const std::string warning = "the file is empty and is skipped. Was it copied in full?";
    return {std::move(file), format.name,
            Layout{.type = options.type.value_or(TokenType{}), .warning = warning}};
  }
  Layout layout = format.parse(probe);
  if (options.type && layout.num_tokens > 0 && layout.type != *options.type) {
    throw ShardError(path, "dtype is ", options.type->name(), ", but this ", format.name,
                     " shard holds ", layout.type.name(), " tokens. Leave dtype out, or check ",
                     "that this is the right file and that it is whole.");
  }
  return {std::move(file), format.name, std::move(layout)};
}

std::string series_of(const Shard& shard) {
  std::string name = shard.file->path();
  std::erase_if(name, [](char c) { return c >= '0' && c <= '9'; });
  return name;
}

/// With dtype given, a shard that has lost its header or its index would pass for bare tokens.
void check_headerless_among_others(std::vector<Shard>& shards) {
  const auto is_raw = [](const Shard& shard) { return shard.format == kRaw.name; };
  if (std::ranges::none_of(shards, is_raw) || std::ranges::all_of(shards, is_raw)) return;
  std::set<std::string> series;
  for (const Shard& shard : shards) {
    if (!is_raw(shard)) series.insert(series_of(shard));
  }
  for (Shard& shard : shards) {
    if (!is_raw(shard) || shard.layout.num_tokens == 0) continue;
    const std::string head = shard.file->head(1024);
    if (head.size() == 1024 && head.find_first_not_of('\0', 16) == head.npos) {
      throw ShardError(
          shard.file->path(), "it starts with zeros where the other shards have a ",
          "header or an index, as an unfinished copy does. Copy or download it again.");
    }
    if (series.contains(series_of(shard))) {
      shard.layout.warning =
          "it is read as bare tokens, though the shards named like it have a header or an index. "
          "Check that it is whole.";
    }
  }
}

}  // namespace

void require_exact_size(const File& file, const Layout& layout) {
  const u128 promised = u128{layout.num_tokens} * layout.type.width + layout.data_offset;
  if (promised == file.size()) return;
  throw ShardError(
      file.path(), "the header promises ", layout.num_tokens, " ", layout.type.name(), " tokens",
      promised < kUnlimited ? message(" (", static_cast<u64>(promised), " bytes)") : "",
      ", but the file has ", file.size(), " bytes. ",
      promised > file.size() ? "It was probably cut short; copy or download it again."
                             : "Something was added to it, or its header is wrong; make it again.");
}

std::vector<Shard> open_shards(const std::vector<std::string>& paths, const ShardOptions& options) {
  std::vector<Shard> shards;
  for (const std::string& path : paths) {
    check_interrupt();
    shards.push_back(open_shard(path, options));
  }
  if (!options.format) check_headerless_among_others(shards);
  return shards;
}

}  // namespace tokenfeed

#include "formats/shard.h"

#include <algorithm>

#include "base/error.h"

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

Shard open_shard(const std::string& path, const ShardOptions& options) {
  const Descriptor opened(path);
  auto file = std::make_unique<const File>(opened, options.io);
  // Not through the mapping, where a fault makes the kernel read far more than a header.
  std::string head(std::min<u64>(file->size(), 4096), '\0');
  opened.read(0, head.size(), reinterpret_cast<std::byte*>(head.data()));
  const Probe probe{*file, head, options.type, options.io};
  const Format& format = options.format ? format_named(*options.format) : recognise(probe);
  if (file->size() == 0 && &format != &kMegatron) {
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

}  // namespace tokenfeed

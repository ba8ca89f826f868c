#include "formats/shard.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/interrupt.h"

namespace tokenfeed {
namespace {

// In the order in which they are tried.
const Format* const kFormats[] = {&kMegatron, &kFairseq, &kLlmc, &kNpy,
                                  &kLitpkds,  &kLitdata, &kRaw};

const Format& format_named(std::string_view name) {
  for (const Format* format : kFormats) {
    if (format->name == name) return *format;
  }
  throw std::logic_error(message("there is no format named ", name));
}

const Format& recognise(const Probe& probe) {
  for (const Format* format : kFormats) {
    if (format->recognises(probe)) return *format;
  }
  refuse_foreign(probe);
  return kRaw;
}

std::unique_ptr<const File> open_with_head(const Bytes& bytes, IoMode io, std::string& head) {
  constexpr u64 kHeadBytes = 4096;
  if (bytes.memory != nullptr) {
    auto file = File::open(bytes, io);
    head = file->head(kHeadBytes);
    return file;
  }
  const Descriptor opened(bytes.path);
  auto file = std::make_unique<const File>(opened, io);
  // Not through the mapping, where a fault makes the kernel read far more than a header.
  head.resize(std::min(file->size(), kHeadBytes));
  opened.read(0, head.size(), reinterpret_cast<std::byte*>(head.data()));
  return file;
}

Shard open_tokens(const ShardSource& source, const ShardOptions& options) {
  std::string head;
  auto file = open_with_head(source.tokens, options.io, head);
  const std::optional<TokenType> type = source.type ? source.type : options.type;
  const Probe probe{*file, head, type, options.vocabulary, options.io};
  const std::optional<std::string>& stated = source.format ? source.format : options.format;
  const Format& format = stated ? format_named(*stated) : recognise(probe);
  if (file->size() == 0 && &format == &kRaw) {
    const std::string warning =
        source.format ? "" : "the file is empty and is skipped. Was it copied in full?";
    return {std::move(file), format.name,
            Layout{.type = type.value_or(TokenType{}), .warning = warning}};
  }
  Layout layout = format.parse(probe);
  if (source.type) {
    // Megatron's index has no code for uint32 that Megatron reads, so only the width must agree.
    if (layout.num_tokens > 0 && layout.type.width != type->width) {
      throw ShardError(file->path(), "it holds ", layout.type.name(), " tokens, but the files ",
                       "beside it say ", type->name(), ". Check that they belong together.");
    }
    layout.type = *type;
  }
  if (options.type && layout.num_tokens > 0 && layout.type != *options.type) {
    throw ShardError(file->path(), "dtype is ", options.type->name(), ", but this ", format.name,
                     " shard holds ", layout.type.name(), " tokens. Leave dtype out, or check ",
                     "that this is the right file and that it is whole.");
  }
  const std::string_view name = layout.dialect.empty() ? format.name : layout.dialect;
  return {std::move(file), name, std::move(layout), !stated && &format == &kRaw};
}

void open_columns(const ShardSource& source, IoMode io, Shard& shard) {
  using enum WeightColumn::Kind;
  const File& file = *shard.file;
  const u64 count = shard.layout.num_tokens;
  if (source.ends) shard.layout.boundaries = boundaries_from_ends(*source.ends, io, file, count);
  if (source.mask) {
    shard.weights = std::make_unique<WeightColumn>(*source.mask, kFlags, io, file, count);
  } else if (source.weights) {
    shard.weights = std::make_unique<WeightColumn>(*source.weights, kFloats, io, file, count);
  }
  if (source.pairs) shard.pairs = std::make_unique<PairColumn>(*source.pairs, io, count);
  if (source.delimiters && source.delimiters->second == count) {
    shard.delimiters = std::make_unique<PositionColumn>(source.delimiters->first, io, count);
  }
}

std::string series_of(const Shard& shard) {
  std::string name = shard.file->path();
  std::erase_if(name, [](char c) { return c >= '0' && c <= '9'; });
  return name;
}

/// With dtype given, a shard that has lost its header or its index would pass for bare tokens.
void check_headerless_among_others(std::vector<Shard>& shards) {
  const auto is_raw = [](const Shard& shard) { return shard.is_guess; };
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

std::vector<Shard> open_shards(const std::vector<ShardSource>& sources,
                               const ShardOptions& options) {
  Evidence unneeded;  // A change is noticed when tokens are read.
  const Witness witness(unneeded);
  std::vector<Shard> shards;
  for (const ShardSource& source : sources) {
    check_interrupt();
    shards.push_back(open_tokens(source, options));
    open_columns(source, options.io, shards.back());
  }
  check_headerless_among_others(shards);
  return shards;
}

}  // namespace tokenfeed

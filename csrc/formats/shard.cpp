#include "formats/shard.h"

#include <algorithm>
#include <map>

#include "base/error.h"

namespace tokenfeed {
namespace {

/// All parsers, by name. The map is inside a function so that it exists before any parser's
/// constructor runs, whichever file is initialised first. It is never destroyed, as a thread may
/// still be opening a shard when the process exits.
std::map<std::string_view, const Parser*>& parsers() {
  static auto& by_name = *new std::map<std::string_view, const Parser*>;
  return by_name;
}

/// A file with no known magic number is bare tokens, unless it is plainly something else.
const Parser& recognise(const Probe& probe) {
  for (const auto& [name, parser] : parsers()) {
    if (parser->recognises != nullptr && parser->recognises(probe)) return *parser;
  }
  refuse_foreign(probe);
  return *parsers().at("raw");
}

std::unique_ptr<const File> open_with_head(const Bytes& bytes, IoMode io, std::string& head) {
  constexpr u64 kHeadBytes = 4096;
  if (bytes.memory != nullptr || bytes.remote != nullptr) {
    auto file = File::open(bytes, io);
    head = file->head(kHeadBytes);
    return file;
  }
  const Descriptor opened(bytes.path);
  auto file = std::make_unique<const File>(opened, io);
  // The head is read with pread. A page fault in the mapping would make the kernel read far more.
  head.resize(std::min(file->size(), kHeadBytes));
  opened.read(0, head.size(), reinterpret_cast<std::byte*>(head.data()));
  return file;
}

Shard open_tokens(const ShardSource& source, const ShardOptions& options, bool is_suspect) {
  std::string head;
  auto file = open_with_head(source.tokens, options.io, head);
  const std::optional<TokenType> type = source.type ? source.type : options.type;
  const Probe probe{source, *file, head, type, options.vocabulary, options.io, is_suspect};
  const std::optional<std::string>& stated = source.parser ? source.parser : options.parser;
  const Parser& parser = stated ? *parsers().at(*stated) : recognise(probe);
  if (file->size() == 0 && parser.name == "raw") {
    const std::string warning =
        source.parser ? "" : "the file is empty. Copy it again, or leave it out of paths.";
    return {std::move(file), parser.name,
            Layout{.type = type.value_or(TokenType{}), .warning = warning}};
  }
  Layout layout = parser.parse(probe);
  const std::string_view name = layout.dialect.empty() ? parser.name : layout.dialect;
  if (source.type) {
    // Only the width must agree. Megatron can't read an index that says uint32, so ours may say
    // int32 for the same bytes, while the manifest has the true type.
    if (layout.num_tokens > 0 && layout.type.width != type->width) {
      throw ShardError(file->path(), "it holds ", layout.type.name(), " tokens, but the files ",
                       "beside it say ", type->name(), ". Check that they belong together.");
    }
    layout.type = *type;
  }
  if (options.type && layout.num_tokens > 0 && layout.type != *options.type) {
    throw ShardError(file->path(), "dtype is ", options.type->name(), ", but this ", name,
                     " shard holds ", layout.type.name(), " tokens. Leave dtype out, or check ",
                     "that this is the right file and that it is whole.");
  }
  return {std::move(file), name, std::move(layout)};
}

void open_columns(const ShardSource& source, const ShardOptions& options, Shard& shard) {
  using enum WeightColumn::Kind;
  const IoMode io = options.io;
  const File& file = *shard.file;
  const u64 count = shard.layout.num_tokens;
  if (source.is_index_unchecked && source.table &&
      !index_fits(source.ends.value(), file, count, source.table, std::nullopt)) {
    throw ShardError(source.ends->path, "the index is damaged, or is not that of ", file.path(),
                     " as it is now. Run `tokenfeed index` again.");
  }
  if (source.ends) shard.layout.boundaries = boundaries_from_ends(*source.ends, io, file, count);
  if (source.mask) {
    shard.weights = std::make_unique<WeightColumn>(*source.mask, kFlags, io, file, count);
  } else if (source.weights) {
    shard.weights = std::make_unique<WeightColumn>(*source.weights, kFloats, io, file, count);
  }
  if (source.pairs) shard.pairs = std::make_unique<PairColumn>(*source.pairs, io, count);
  if (!source.delimiters) return;
  const std::optional<u64> eos_id = options.vocabulary.eos_id, bos_id = options.vocabulary.bos_id;
  if (source.is_index_unchecked
          ? index_fits(*source.delimiters, file, count, {}, eos_id ? eos_id : bos_id)
          : source.indexed_tokens == count) {
    shard.delimiters = std::make_unique<PositionColumn>(*source.delimiters, io, count);
  }
}

}  // namespace

Parser::Parser(std::string_view parser_name, Parse parse_layout, Recognise has_magic)
    : name(parser_name), parse(parse_layout), recognises(has_magic) {
  parsers()[name] = this;
}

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

std::string_view Shard::contents() const {
  const PairColumn* const column = kind().pairs.get();
  if (column == nullptr) return "documents";
  return column->has_logps() ? "preference pairs with log-probabilities" : "preference pairs";
}

Shard open_shard(const ShardSource& source, const ShardOptions& options, bool is_suspect) {
  const File::Counts before = File::opened();
  Shard shard = open_tokens(source, options, is_suspect);
  open_columns(source, options, shard);
  shard.may_stall = File::opened().stalling > before.stalling;
  shard.is_distant = File::opened().distant > before.distant;
  return shard;
}

}  // namespace tokenfeed

#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/numbers.h"
#include "base/token_type.h"
#include "io/file.h"

namespace tokenfeed {

struct Vocabulary {
  std::optional<u64> eos_id;
  std::optional<u64> bos_id;
  std::optional<u64> size;
  /// The ids that documents start and end with. Unlike the two above, they may come from a
  /// manifest, and are never used to find documents.
  std::optional<u64> first_id = {};
  std::optional<u64> last_id = {};
};

/// Document boundaries that are stored with a shard. Any thread may read them.
class StoredBoundaries {
 public:
  virtual ~StoredBoundaries() = default;

  /// Appends `base` plus each position in `tokens` at which a document starts, in order. A position
  /// comes twice where a document is empty.
  virtual void find_starts(Range tokens, u64 base, std::vector<u64>& starts) const = 0;
};

/// The sequences of a Megatron index. A document is made of any number of consecutive sequences.
class Sequences : public StoredBoundaries {
 public:
  virtual u64 size() const = 0;
  virtual Range tokens_of(u64 sequence) const = 0;
  /// Writes every sequence's length to `out`. Throws if any sequence's entry is damaged.
  virtual void read_lengths(u32* out) const = 0;
};

/// Where the tokens lie in a file.
struct Layout {
  TokenType type;
  u64 data_offset = 0;
  u64 num_tokens = 0;
  std::unique_ptr<const StoredBoundaries> boundaries = nullptr;
  std::string warning = "";  ///< Something suspicious that is not proof of a fault.
  /// The format's name where it differs from the parser's, as "fairseq" does from "megatron".
  std::string_view dialect = "";
};

/// One shard, as Python's registry of formats describes it: its files, and what Python has read in
/// the small ones among them. The core reads these files, and never looks for others.
struct ShardSource {
  Bytes tokens;  ///< Its `offset` is 0, unless a companion has told where the tokens start.
  /// The parser to use. If absent, the file's magic number decides.
  std::optional<std::string> parser = {};
  std::optional<TokenType> type = {};
  std::optional<Bytes> index = {};    ///< A file that the parser reads, such as Megatron's .idx.
  std::optional<Bytes> ends = {};     ///< The position at which each document ends.
  std::optional<Bytes> mask = {};     ///< A byte for each token: 1 if it has loss.
  std::optional<Bytes> weights = {};  ///< A float for each token: its loss weight.
  std::optional<Bytes> pairs = {};    ///< A `Pair` for each preference pair.
  /// The positions of the corpus's delimiter, as `tokenfeed index` saved them. They are used only
  /// if the shard still has `indexed_tokens` tokens, as it had when it was indexed.
  std::optional<Bytes> delimiters = {};
  u64 indexed_tokens = 0;
  /// Whether this is the last of a series of numbered files. Only the litpkds parser needs to know.
  bool ends_series = true;
  /// If the file's name shows that it is not bare tokens, this is the text for the error, such as
  /// "an MDS shard, ...". The file is then refused, unless a parser recognises its header.
  std::string foreign = "";
  /// Whether the index of `tokenfeed index` in `delimiters` or `ends` is still to be matched with
  /// the shard. `table` is the dolma table that such `ends` were made from.
  bool is_index_unchecked = false;
  std::optional<Bytes> table = {};
};

/// Everything that a parser is given about one shard.
struct Probe {
  const ShardSource& source;
  const File& file;
  std::string_view head;  ///< The file's first 4,096 bytes, or all of it.
  std::optional<TokenType> stated_type;
  const Vocabulary& vocabulary;
  IoMode io;
  /// Whether to compare its ends with its middle. That takes more reads, so it is done only for a
  /// corpus's first shard, and not if the user has stated the format.
  bool is_suspect = true;
};

/// Validates one format's bytes. To add a parser, define a constant of this type in a new file of
/// this folder; its constructor registers it.
struct Parser {
  using Parse = Layout (*)(const Probe&);
  using Recognise = bool (*)(const Probe&);
  Parser(std::string_view parser_name, Parse parse_layout, Recognise has_magic = nullptr);

  std::string_view name;
  /// Checks the header against the file's size, and says where the tokens are.
  Parse parse;
  /// Whether the file starts with this format's magic number. If so, no other parser is tried, and
  /// any fault in the file is an error. Null for a format without a magic number, whose parser is
  /// used only when Python names it.
  Recognise recognises;
};

/// The token type for a dtype `code` in a Megatron, fairseq or litpkds header. An error names
/// `file`.
TokenType type_of_code(const File& file, int code);

/// Throws unless the file is exactly as long as `layout` says.
void require_exact_size(const File& file, const Layout& layout);

/// Throws if the file is of a known kind that does not hold bare tokens, such as an archive.
void refuse_foreign(const Probe& probe);

/// Some bytes from the middle of the file, starting at a multiple of 8. A tiny file gives them all.
std::string middle_of(const Probe& probe);

/// Text such as "a header", if an end of a file of bare tokens is unlike its middle; else nothing.
std::string_view odd_ends(const Probe& probe, TokenType type);

/// Whether `tokenfeed index` made `index` from a shard with this one's size and sample, and for
/// this delimiter. For an index of a dolma shard, `table` is its .csv.gz, and `delimiter` is
/// absent.
///
/// Python checks most indexes when it finds them, in _formats/index.py. This is for the shards
/// behind URLs that are left unread until their first use.
bool index_fits(const Bytes& index, const File& shard, u64 num_tokens,
                const std::optional<Bytes>& table, std::optional<u64> delimiter);

}  // namespace tokenfeed

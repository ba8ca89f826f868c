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
};

/// Document boundaries that are stored with a shard. Any thread may ask.
class StoredBoundaries {
 public:
  virtual ~StoredBoundaries() = default;

  /// Appends `base` plus each position in `tokens` at which a document starts, in order. A position
  /// comes twice where a document is empty.
  virtual void find_starts(Range tokens, u64 base, std::vector<u64>& starts) const = 0;
};

/// The sequences of a Megatron index, of which a document has any number.
class Sequences : public StoredBoundaries {
 public:
  virtual u64 size() const = 0;
  virtual Range tokens_of(u64 sequence) const = 0;
  /// Checks all of them.
  virtual void read_lengths(u32* out) const = 0;
};

/// Where the tokens lie in a file.
struct Layout {
  TokenType type;
  u64 data_offset = 0;
  u64 num_tokens = 0;
  std::unique_ptr<const StoredBoundaries> boundaries = nullptr;
  std::string warning = "";       ///< Something suspicious that is not proof of a fault.
  std::string_view dialect = "";  ///< The format's name, if the file turned out to be a relative's.
};

/// What a format has to go on.
struct Probe {
  const File& file;
  std::string_view head;  ///< The file's first 4,096 bytes, or all of it.
  std::optional<TokenType> stated_type;
  const Vocabulary& vocabulary;
  IoMode io;
};

struct Format {
  std::string_view name;
  /// Whether the file claims to be of this format. If it does, a fault in it is an error.
  bool (*recognises)(const Probe&);
  /// Validates the header against the file's size.
  Layout (*parse)(const Probe&);
};

extern const Format kFairseq;
extern const Format kLitdata;
extern const Format kLitpkds;
extern const Format kLlmc;
extern const Format kMegatron;
extern const Format kNpy;
extern const Format kRaw;

/// The type for a dtype code of Megatron and its relatives, which `file` holds.
TokenType type_of_code(const File& file, int code);

/// Throws unless the file is exactly as long as `layout` says.
void require_exact_size(const File& file, const Layout& layout);

/// Throws if the file is of a known kind that is not a run of tokens.
void refuse_foreign(const Probe& probe);

}  // namespace tokenfeed

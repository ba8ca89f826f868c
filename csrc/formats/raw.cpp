// Headerless files: nothing but tokens, of a type that the user states.

#include "base/error.h"
#include "formats/parser.h"

namespace tokenfeed {
namespace {

/// Whether the file starts with `T`s that are all below `bound`, and not all zero.
template <class T>
bool looks_like(const Probe& probe, u64 bound) {
  if (probe.file.size() % sizeof(T) != 0) return false;
  bool any = false;
  for (u64 at = 0; at < probe.head.size(); at += sizeof(T)) {
    const u64 id = field_at<T>(probe.head, at);
    if (id >= bound) return false;
    any |= id != 0;
  }
  return any;
}

/// Guesses the tokens' type from the start of the file. Read with the right type, ids are small.
/// Read with too wide a type, they are far larger than any vocabulary. So the widest is tried
/// first.
TokenType likely_type(const Probe& probe) {
  constexpr u64 kLargestVocabulary = 1 << 19;
  if (looks_like<u64>(probe, kLargestVocabulary)) return {8, true};
  if (looks_like<u32>(probe, kLargestVocabulary)) return {4};
  if (looks_like<u16>(probe, 1024)) return {2};
  return {probe.file.size() % 2 == 1 || looks_like<u8>(probe, 128) ? 1u : 2u};
}

Layout parse(const Probe& probe) {
  const File& file = probe.file;
  const TokenType likely = likely_type(probe);
  if (!probe.stated_type) {
    throw ShardError(file.path(), "the file starts with no known magic number and has no index ",
                     "beside it. If it is bare tokens, state their dtype; they look like dtype=\"",
                     likely.name(), "\". If it should have a header, that is damaged.");
  }
  const TokenType type = *probe.stated_type;
  if (file.size() % type.width != 0) {
    throw ShardError(file.path(), "the file has ", file.size(), " bytes, which is not a whole ",
                     "number of ", type.name(), " tokens. Check dtype; if it is right, the file ",
                     "was cut short.");
  }
  Layout layout{type, 0, file.size() / type.width};
  if (probe.head.size() >= 1024 && likely.width >= 4 && likely.width > type.width) {
    layout.warning = message("dtype is ", type.name(), ", but the tokens look like ", likely.name(),
                             ": their upper halves are nearly all zero. Check dtype.");
  }
  return layout;
}

const Parser kParser("raw", parse);

}  // namespace

}  // namespace tokenfeed

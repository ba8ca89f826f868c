// Headerless files: nothing but tokens, of a type that the user states.

#include "base/error.h"
#include "formats/parser.h"

namespace tokenfeed {
namespace {

/// Whether `sample` is made of `T`s that are all below `bound`, and not all zero.
template <class T>
bool looks_like(const Probe& probe, std::string_view sample, u64 bound) {
  if (probe.file.size() % sizeof(T) != 0) return false;
  bool any = false;
  for (u64 at = 0; at < sample.size(); at += sizeof(T)) {
    const u64 id = field_at<T>(sample, at);
    if (id >= bound) return false;
    any |= id != 0;
  }
  return any;
}

/// Guesses the tokens' type from a sample of the file. Read with the right type, ids are small.
/// Read with too wide a type, they are far larger than any vocabulary. So the widest is tried
/// first.
TokenType likely_type(const Probe& probe, std::string_view sample) {
  constexpr u64 kLargestVocabulary = 1 << 19;
  if (looks_like<u64>(probe, sample, kLargestVocabulary)) return {8, true};
  if (looks_like<u32>(probe, sample, kLargestVocabulary)) return {4};
  if (looks_like<u16>(probe, sample, 1024)) return {2};
  return {probe.file.size() % 2 == 1 || looks_like<u8>(probe, sample, 128) ? 1u : 2u};
}

[[noreturn]] void ask_for_type(const Probe& probe) {
  constexpr auto kUnknown = "the file starts with no known magic number and has no index beside it";
  const TokenType likely = likely_type(probe, middle_of(probe));
  if (const std::string_view ends = odd_ends(probe, likely); !ends.empty()) {
    throw ShardError(probe.file.path(), kUnknown, ", but it seems to have ", ends, " of another ",
                     "format. Read it with the tool that made it, and store its tokens with ",
                     "tokenfeed.Writer.");
  }
  throw ShardError(probe.file.path(), kUnknown, ". If it is bare tokens, state their dtype; they ",
                   "look like dtype=\"", likely.name(), "\". If it should have a header, that is ",
                   "damaged.");
}

Layout parse(const Probe& probe) {
  const File& file = probe.file;
  if (!probe.stated_type) ask_for_type(probe);
  const TokenType likely = likely_type(probe, probe.head);
  const TokenType type = *probe.stated_type;
  if (file.size() % type.width != 0) {
    throw ShardError(file.path(), "the file has ", file.size(), " bytes, which is not a whole ",
                     "number of ", type.name(), " tokens. Check dtype; if it is right, the file ",
                     "was cut short.");
  }
  Layout layout{type, 0, file.size() / type.width};
  if (probe.head.size() >= 1024 && likely.width >= 4 && likely.width > type.width) {
    layout.warning = message("dtype is ", type.name(), ", but the tokens look like ", likely.name(),
                             ": their upper halves are nearly all zero. Check dtype; ",
                             "format=\"raw\" lets such a file through.");
  } else if (probe.is_suspect && !probe.source.parser) {
    if (const std::string_view ends = odd_ends(probe, type); !ends.empty()) {
      layout.warning =
          message("it seems to have ", ends, ", unlike the ", type.name(),
                  " tokens in its middle, and that is read as tokens too. Check which ",
                  "tool made it; if it is all tokens, pass format=\"raw\".");
    }
  }
  return layout;
}

const Parser kParser("raw", parse);

}  // namespace

}  // namespace tokenfeed

// TinyLlama's packed files: a magic, a version, a dtype code and a count, then the tokens. The last
// file of a series is filled up with a delimiter, and its real length is recorded nowhere.

#include "base/error.h"
#include "formats/index_array.h"
#include "formats/parser.h"

namespace tokenfeed {
namespace {

constexpr std::string_view kMagic = "LITPKDS";
constexpr u64 kHeaderBytes = 24;
constexpr u64 kSuspiciousRun = 1024;

bool recognises(const Probe& probe) { return probe.head.starts_with(kMagic); }

/// Shortens the layout by the copies of the delimiter that fill up the file. If that is an EOS, one
/// copy stays, to end the last document.
void leave_out_fill(const Probe& probe, Layout& layout) {
  const auto [id, run] = with_token_type(layout.type, [&]<class T>(T) {
    IndexArray<T> tokens(probe.file, kHeaderBytes, layout.num_tokens);
    u64 first = layout.num_tokens - 1;
    const T last = tokens[first];
    while (first > 0 && tokens[first - 1] == last) --first;
    return std::pair(static_cast<u64>(last), layout.num_tokens - first);
  });
  if (run > 1 && (id == probe.vocabulary.eos_id || id == probe.vocabulary.bos_id)) {
    layout.num_tokens -= run - (id == probe.vocabulary.eos_id);
  } else if (run >= kSuspiciousRun) {
    layout.warning = message("it ends with ", run, " copies of id ", static_cast<i64>(id),
                             ", which are probably fill. Pass that id as eos_id or bos_id to ",
                             "leave them out; format=\"litpkds\" lets such a file through.");
  }
}

Layout parse(const Probe& probe) {
  const File& file = probe.file;
  if (!recognises(probe) || probe.head.size() < kHeaderBytes) {
    throw ShardError(file.path(), "the file does not start with the magic LITPKDS and a whole ",
                     "header. Copy or make it again.");
  }
  if (const u64 version = field_at<u64>(probe.head, 7); version != 1) {
    throw ShardError(file.path(), "the header has version ", version,
                     ", not 1. Copy or make it again.");
  }
  Layout layout{type_of_code(file, field_at<u8>(probe.head, 15)), kHeaderBytes,
                field_at<u64>(probe.head, 16)};
  require_exact_size(file, layout);
  if (layout.num_tokens > 0 && probe.source.ends_series) leave_out_fill(probe, layout);
  return layout;
}

const Parser kParser("litpkds", parse, recognises);

}  // namespace

}  // namespace tokenfeed

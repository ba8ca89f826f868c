// llm.c shards: 256 int32 values (magic, version, token count, zeros), then the tokens.

#include "base/error.h"
#include "formats/parser.h"

namespace tokenfeed {
namespace {

constexpr u64 kHeaderBytes = 1024;
constexpr i32 kNarrowMagic = 20240520;  // uint16, or uint8 in the ESM2 speedrun
constexpr i32 kWideMagic = 20240801;    // uint32

/// Whether the file looks like an llm.c shard apart from its magic number. Such a damaged shard
/// must be an error, or its header would be read as bare tokens and nobody would notice.
bool has_shape_of_header(const Probe& probe) {
  if (probe.file.size() <= kHeaderBytes) return false;
  const u64 count = field_at<u32>(probe.head, 8);
  const u64 payload = probe.file.size() - kHeaderBytes;
  return probe.head.find_first_not_of('\0', 12) >= kHeaderBytes &&
         (payload == count || payload == 2 * count || payload == 4 * count);
}

bool recognises(const Probe& probe) {
  if (probe.head.size() < 4) return false;
  const i32 magic = field_at<i32>(probe.head, 0);
  return magic == kNarrowMagic || magic == kWideMagic || has_shape_of_header(probe);
}

/// uint8 and uint16 shards have the same header, so only the size tells them apart.
TokenType narrow_type(const Probe& probe, u64 count) {
  const u64 payload = probe.file.size() - kHeaderBytes;
  if (count > 0 && payload == count) return {1};
  if (payload == 2 * count) return {2};
  if (probe.stated_type == TokenType{1} || probe.stated_type == TokenType{2}) {
    return *probe.stated_type;
  }
  throw ShardError(probe.file.path(), "the header promises ", count, " tokens (",
                   kHeaderBytes + 2 * count, " bytes as uint16, or ", kHeaderBytes + count,
                   " as uint8), but the file has ", probe.file.size(), " bytes. ",
                   payload < 2 * count ? "It was probably cut short; copy or download it again."
                                       : "It has extra bytes or a wrong header; make it again.");
}

Layout parse(const Probe& probe) {
  const std::string& path = probe.file.path();
  if (probe.head.size() < kHeaderBytes) {
    throw ShardError(path, "an llm.c header takes 1,024 bytes, but the file has ",
                     probe.file.size(), ". It was probably cut short; copy or download it again.");
  }
  const i32 magic = field_at<i32>(probe.head, 0);
  const i32 version = field_at<i32>(probe.head, 4);
  const i32 count = field_at<i32>(probe.head, 8);
  if (magic != kNarrowMagic && magic != kWideMagic) {
    throw ShardError(path, "the magic number is ", magic, ", but an llm.c shard's is ",
                     kNarrowMagic, " or ", kWideMagic, ". The header is damaged, or this is ",
                     "another kind of file; copy or make the shard again.");
  }
  if (const i32 expected = magic == kWideMagic ? 7 : 1; version != expected) {
    throw ShardError(path, "the header has version ", version, ", but magic number ", magic,
                     " goes with version ", expected, ". Copy or make the shard again.");
  }
  if (count < 0) {
    throw ShardError(path, "the header gives a negative token count (", count, "). An llm.c ",
                     "shard holds fewer than 2^31 tokens; write smaller shards.");
  }
  const auto num_tokens = static_cast<u64>(count);
  Layout layout{magic == kWideMagic ? TokenType{4} : narrow_type(probe, num_tokens), kHeaderBytes,
                num_tokens};
  require_exact_size(probe.file, layout);
  return layout;
}

const Parser kParser("llmc", parse, recognises);

}  // namespace

}  // namespace tokenfeed

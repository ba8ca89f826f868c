// docs/internals/stored-formats.md describes the header of an index.

#include "formats/parser.h"

namespace tokenfeed {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kMagicAndVersion = "TFINDEX\0\1\0\0\0"sv;
constexpr u64 kHeaderBytes = 64;
constexpr u64 kSampleBytes = 1024;

/// As zlib computes it.
u32 crc32(std::string_view bytes) {
  u32 crc = ~u32{0};
  for (const char byte : bytes) {
    crc ^= static_cast<u8>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
  }
  return ~crc;
}

u32 sample_crc(const File& shard, const std::optional<Bytes>& table) {
  const u64 length = std::min(shard.size(), kSampleBytes);
  const u64 last = shard.size() - length;
  std::string sample;
  for (const u64 at : {u64{0}, last / 2, last}) sample += shard.copy_of({at, at + length});
  if (table) {
    const auto file = File::open(*table, IoMode::kPread);
    sample += file->copy_of({file->size() - std::min<u64>(file->size(), 8), file->size()});
  }
  return crc32(sample);
}

}  // namespace

bool index_fits(const Bytes& index, const File& shard, u64 num_tokens,
                const std::optional<Bytes>& table, std::optional<u64> delimiter) {
  const auto file = File::open(index, IoMode::kPread);
  const std::string header = file->head(kHeaderBytes);
  return header.size() == kHeaderBytes && header.starts_with(kMagicAndVersion) &&
         field_at<u32>(header, 60) == crc32(header.substr(0, 60)) &&
         field_at<u64>(header, 16) == delimiter.value_or(kUnlimited) &&
         field_at<u64>(header, 32) == shard.size() && field_at<u64>(header, 40) == num_tokens &&
         kHeaderBytes + 8 * u128{field_at<u64>(header, 48)} == file->size() &&
         field_at<u32>(header, 12) == sample_crc(shard, table);
}

}  // namespace tokenfeed

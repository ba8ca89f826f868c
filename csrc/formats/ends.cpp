// Notices the header or trailer of an unknown format, which would otherwise be read as tokens. It
// compares the ends of the file with its middle.

#include <algorithm>
#include <bit>
#include <cstring>
#include <set>

#include "formats/parser.h"

namespace tokenfeed {
namespace {

constexpr u64 kEndBytes = 64;
constexpr u64 kSmallestFile = 1024;
constexpr u64 kMiddleBytes = 1 << 14;

/// What a stretch of the file is like, if it is taken for tokens.
struct Traits {
  u64 highest = 0;
  u64 zero_bytes = 0;    ///< The most in a row.
  u64 longest_text = 0;  ///< The most printable bytes in a row.
};

Traits traits_of(std::string_view bytes, u64 width) {
  Traits traits;
  for (u64 i = 0; i < bytes.size() / width; ++i) {
    u64 id = 0;
    std::memcpy(&id, bytes.data() + i * width, width);
    traits.highest = std::max(traits.highest, id);
  }
  u64 run = 0, zeros = 0;
  for (const char c : bytes) {
    run = ' ' <= c && c <= '~' ? run + 1 : 0;
    traits.longest_text = std::max(traits.longest_text, run);
    zeros = c == 0 ? zeros + 1 : 0;
    traits.zero_bytes = std::max(traits.zero_bytes, zeros);
  }
  return traits;
}

bool is_magic(std::string_view four_bytes) {
  return std::ranges::all_of(four_bytes, [](char c) { return 'A' <= c && c <= 'Z'; });
}

/// A header has a magic number or other text, large numbers, or the zero bytes of small ones.
bool stands_out(const Traits& end, bool has_magic, const Traits& middle) {
  const bool middle_is_text = middle.longest_text >= 32;
  const bool has_text = has_magic || end.longest_text >= std::max<u64>(12, 2 * middle.longest_text);
  return (has_text && !middle_is_text) ||
         std::bit_width(end.highest) > std::bit_width(middle.highest) + 2 ||
         (end.zero_bytes >= 5 && end.zero_bytes > middle.zero_bytes + 1);
}

}  // namespace

std::string middle_of(const Probe& probe) {
  const u64 size = probe.file.size();
  if (size < kSmallestFile) return std::string(probe.head);
  const u64 length = std::min(size / 2, kMiddleBytes) / 8 * 8;
  const u64 first = (size - length) / 2 / 8 * 8;
  return probe.file.copy_of({first, first + length});
}

std::string_view odd_ends(const Probe& probe, TokenType type) {
  const u64 size = probe.file.size();
  if (size < kSmallestFile) return "";
  const std::string sample = middle_of(probe);
  // A stretch of padding says nothing about the tokens.
  if (std::set(sample.begin(), sample.end()).size() < 4) return "";
  const Traits middle = traits_of(sample, type.width);
  const std::string_view head = probe.head.substr(0, kEndBytes);
  const std::string tail = probe.file.copy_of({size - kEndBytes, size});
  Traits last = traits_of(tail, type.width);
  // Many zeros at the very end are padding. A few may be the upper bytes of a count.
  if (tail.ends_with(std::string(8, '\0'))) last.zero_bytes = 0;
  const bool has_header =
      stands_out(traits_of(head, type.width), is_magic(head.substr(0, 4)), middle);
  const bool has_trailer = stands_out(last, is_magic(tail.substr(kEndBytes - 4)), middle);
  if (has_header && has_trailer) return "a header and a trailer";
  return has_header ? "a header" : has_trailer ? "a trailer" : "";
}

}  // namespace tokenfeed

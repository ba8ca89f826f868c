// NumPy files: a magic, a version, the header's length, the header, then the data. The header is a
// Python dictionary literal.

#include <charconv>

#include "base/error.h"
#include "formats/parser.h"

namespace tokenfeed {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr u64 kMaxHeaderBytes = 1 << 16;

bool recognises(const Probe& probe) { return probe.head.starts_with(kMagic); }

[[noreturn]] void throw_damaged(const File& file, std::string_view cause) {
  throw ShardError(file.path(), "the NumPy header is damaged (", cause,
                   "). Copy or save the file again.");
}

void skip_any(std::string_view& text, std::string_view characters) {
  text.remove_prefix(std::min(text.find_first_not_of(characters), text.size()));
}

/// The rest of `dictionary`, starting at the value of `key`.
std::string_view value_of(const File& file, std::string_view dictionary, std::string_view key) {
  for (const char* quote : {"'", "\""}) {
    if (const u64 at = dictionary.find(message(quote, key, quote)); at != dictionary.npos) {
      std::string_view value = dictionary.substr(at + key.size() + 2);
      skip_any(value, ": ");
      if (!value.empty()) return value;
    }
  }
  throw_damaged(file, message("it has no '", key, "'"));
}

TokenType parse_type(const File& file, std::string_view value) {
  const bool quoted = value[0] == '\'' || value[0] == '"';
  const std::string_view descr = quoted ? value.substr(1, value.find(value[0], 1) - 1) : "";
  if (descr.size() == 3 && (descr[1] == 'u' || descr[1] == 'i')) {
    const auto width = static_cast<u64>(descr[2] - '0');
    const bool little_endian = descr[0] == '<' || descr[0] == '=' || width == 1;
    if (little_endian && std::has_single_bit(width) && width <= 8) return {width, descr[1] == 'i'};
  }
  throw ShardError(file.path(), "the array's dtype is ",
                   quoted ? message("'", descr.substr(0, 16), "'") : "structured",
                   ", but tokens must be little-endian integers. Save it again with, for ",
                   "example, array.astype('<u4').");
}

struct Shape {
  u64 elements = 1;
  u64 long_axes = 0;  ///< Axes longer than 1. With two or more, C and Fortran order differ.
};

Shape parse_shape(const File& file, std::string_view value) {
  if (!value.starts_with('(')) throw_damaged(file, "its shape is not a tuple");
  Shape shape;
  value.remove_prefix(1);
  for (skip_any(value, " "); !value.starts_with(')'); skip_any(value, "L, ")) {
    u64 length = 0;
    const auto [end, error] = std::from_chars(value.data(), value.data() + value.size(), length);
    if (error != std::errc{} || __builtin_mul_overflow(shape.elements, length, &shape.elements)) {
      throw_damaged(file, "its shape is not a tuple of possible sizes");
    }
    shape.long_axes += length > 1;
    value.remove_prefix(static_cast<u64>(end - value.data()));
  }
  return shape;
}

Layout parse(const Probe& probe) {
  const File& file = probe.file;
  if (!recognises(probe)) {
    throw ShardError(file.path(), "the file does not start with NumPy's magic. If it is bare ",
                     "tokens, as dolma's .npy files are, leave format out and pass dtype.");
  }
  if (probe.head.size() < 12) throw_damaged(file, "it is cut short");
  const int version = field_at<u8>(probe.head, 6);
  if (version < 1 || version > 3) {
    throw_damaged(file, message("its version is ", version, ", not 1, 2 or 3"));
  }
  const u64 start = version == 1 ? 10 : 12;
  const u64 length = version == 1 ? field_at<u16>(probe.head, 8) : field_at<u32>(probe.head, 8);
  if (length > kMaxHeaderBytes) throw_damaged(file, message("it claims ", length, " bytes"));
  if (start + length > file.size()) throw_damaged(file, "it is cut short");

  const std::string dictionary = file.head(start + length).substr(start);
  const TokenType type = parse_type(file, value_of(file, dictionary, "descr"));
  const Shape shape = parse_shape(file, value_of(file, dictionary, "shape"));
  if (shape.long_axes > 1 && !value_of(file, dictionary, "fortran_order").starts_with("False")) {
    throw ShardError(file.path(), "the array is in Fortran order, so its rows are not stored in ",
                     "one piece. Save it again with numpy.ascontiguousarray(array).");
  }
  Layout layout{type, start + length, shape.elements};
  require_exact_size(file, layout);
  return layout;
}

const Parser kParser("npy", parse, recognises);

}  // namespace

}  // namespace tokenfeed

// Recognises files that are named like shards but hold something else, such as an archive or a web
// page. Without these checks, their bytes would be read as plausible tokens.

#include <algorithm>
#include <set>

#include "base/error.h"
#include "formats/parser.h"

namespace tokenfeed {
namespace {

using namespace std::string_view_literals;

struct Foreign {
  std::string_view magic;
  std::string_view what;
  u64 offset = 0;
};

constexpr std::string_view kCompressed = "a compressed file. Decompress it first";
constexpr std::string_view kLlmcOther =
    "an llm.c file of weights, state, a tokenizer or an evaluation set. Leave it out of the paths";
constexpr std::string_view kTable =
    "an Arrow or Parquet table, which can't be read in place. Run `tokenfeed prepare` on it if "
    "it holds text, or `tokenfeed convert` if it holds tokens";

constexpr Foreign kForeign[] = {
    {"\x1f\x8b\x08", kCompressed},
    {"\x28\xb5\x2f\xfd", kCompressed},
    {"\xfd\x37zXZ\0"sv, kCompressed},
    {"\x04\x22\x4d\x18", kCompressed},
    {"7z\xbc\xaf\x27\x1c", kCompressed},
    {"1AY&SY", kCompressed, 4},
    {"ustar", "a tar archive. Unpack it first", 257},
    {"\x89HDF\r\n", "an HDF5 file. Save the tokens with numpy.save"},
    {"version https://git-lfs", "a Git LFS pointer. Fetch the data with `git lfs pull`"},
    {"PK\x03\x04", "a ZIP archive, such as torch.save writes. Save the tokens with numpy.save"},
    {"\x80\x02\x8a\x0a\x6c\xfc", "a pickle from torch.save. Save the tokens with numpy.save"},
    {"GGUF", "a file of model weights. Leave it out of the paths"},
    {"\xc6\xd7\x34\x01", kLlmcOther},  // 20240326
    {"\xc7\xd7\x34\x01", kLlmcOther},  // 20240327
    {"\xc8\xd7\x34\x01", kLlmcOther},  // 20240328
    {"\x8a\xd8\x34\x01", kLlmcOther},  // 20240522
    {"\x8f\xd8\x34\x01", kLlmcOther},  // 20240527
    {"\xa3\xd9\x34\x01", kLlmcOther},  // 20240803
    {"PAR1", kTable},
    {"ARROW1", kTable},
    {"MMIDIDX\0\0"sv, "a Megatron index. Name its .bin file instead"},
};

bool is_web_page(const Probe& probe) {
  std::string start(probe.head.substr(
      std::min(probe.head.find_first_not_of("\xef\xbb\xbf \t\r\n"), probe.head.size()), 16));
  for (char& c : start) c = 'A' <= c && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  constexpr std::string_view kTags[] = {"<!doctype", "<!--", "<?xml", "<html", "<head", "<body"};
  return std::ranges::any_of(kTags, [&](std::string_view tag) { return start.starts_with(tag); });
}

/// Whether the file starts with nothing but printable ASCII. Tokens wider than a byte never look
/// like that, as the commonest ids are small and so have unprintable bytes. A stretch of one
/// padding id could, so text must also have at least 8 different characters.
bool is_text(const Probe& probe) {
  const auto is_printable = [](char c) {
    return (' ' <= c && c <= '~') || ('\t' <= c && c <= '\r');
  };
  return probe.stated_type && probe.stated_type->width > 1 &&
         std::ranges::all_of(probe.head, is_printable) &&
         std::set(probe.head.begin(), probe.head.end()).size() >= 8;
}

/// A safetensors file starts with eight bytes of length, and then a JSON object.
bool is_safetensors(const Probe& probe) {
  return probe.head.size() > 10 && probe.head.substr(8, 2) == "{\"" &&
         field_at<u64>(probe.head, 0) <= probe.file.size() - 8 &&
         (probe.head.find("\"data_offsets\"") != probe.head.npos ||
          probe.head.substr(10).starts_with("__metadata__"));
}

/// A litdata chunk starts with a count, then that many offsets, then the file's size.
bool has_offset_table(const Probe& probe) {
  if (probe.head.size() < 12) return false;
  const u64 table_end = 4 * (u64{field_at<u32>(probe.head, 0)} + 2);
  if (table_end > probe.file.size()) return false;
  return probe.file.size() > 1024 && probe.file.at<u32>(table_end - 4) == probe.file.size() &&
         field_at<u32>(probe.head, 4) == table_end;
}

/// An Arrow stream starts with 0xffffffff, the length of its schema, and the offset of the schema's
/// root table.
bool is_arrow_stream(const Probe& probe) {
  if (probe.head.size() < 16 || !probe.head.starts_with("\xff\xff\xff\xff")) return false;
  const u64 length = field_at<u32>(probe.head, 4);
  return length > 0 && length % 8 == 0 && length < probe.file.size() &&
         field_at<u32>(probe.head, 8) < std::min<u64>(length, 256);
}

std::string_view identify(const Probe& probe) {
  if (!probe.source.foreign.empty()) return probe.source.foreign;
  for (const Foreign& kind : kForeign) {
    const std::string_view place = probe.head.substr(std::min(kind.offset, probe.head.size()));
    if (place.starts_with(kind.magic)) return kind.what;
  }
  if (is_web_page(probe))
    return "a web page, as a failed download leaves. Download the shard again";
  if (is_text(probe)) return "text, perhaps a server's error message. Download the shard again";
  if (is_safetensors(probe)) return "a safetensors file. Leave it out of the paths";
  if (is_arrow_stream(probe)) return kTable;
  if (has_offset_table(probe)) return "a litdata chunk without its index.json. Put that beside it";
  return "";
}

}  // namespace

void refuse_foreign(const Probe& probe) {
  if (const std::string_view what = identify(probe); !what.empty()) {
    throw ShardError(probe.file.path(), "this is ", what,
                     ". If it really is bare tokens, pass format=\"raw\".");
  }
}

}  // namespace tokenfeed

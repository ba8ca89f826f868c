// litdata's token files, which it calls chunks: a count of items, the byte offset of each item and
// of the file's end, then the tokens. The tokens' type is in the folder's index.json.

#include "base/error.h"
#include "formats/index_array.h"
#include "formats/parser.h"

namespace tokenfeed {
namespace {

constexpr std::string_view kWayOut = "Copy or make the chunk again.";

class OffsetTable final : public StoredBoundaries {
 public:
  OffsetTable(const File& file, u64 num_items, const Layout& layout)
      : file_(file), num_items_(num_items), start_(layout.data_offset), width_(layout.type.width) {}

  void find_starts(Range tokens, u64 base, std::vector<u64>& starts) const override {
    IndexArray<u32> offsets(file_, 4, num_items_ + 1);
    const u64 first = offsets.lower_bound(start_ + tokens.begin * width_, file_.size());
    for (u64 i = first - std::min<u64>(first, 2); i < num_items_; ++i) {
      const u64 offset = offsets[i];
      const u64 next = offsets[i + 1];
      if (offset < start_ || offset > next || next > file_.size() ||
          (offset - start_) % width_ != 0) {
        throw ShardError(file_.path(), "item ", i, " runs from byte ", offset, " to ", next,
                         ", so the table of offsets is damaged. ", kWayOut);
      }
      const u64 position = (offset - start_) / width_;
      if (position >= tokens.end) break;
      if (i >= first) starts.push_back(base + position);
    }
  }

 private:
  const File& file_;
  u64 num_items_;
  u64 start_;
  u64 width_;
};

Layout parse(const Probe& probe) {
  const File& file = probe.file;
  if (!probe.stated_type) {
    throw ShardError(file.path(), "a litdata chunk's type is in the index.json beside it, which ",
                     "does not list this file. Restore the index.");
  }
  const u64 num_items = probe.head.size() < 8 ? 0 : field_at<u32>(probe.head, 0);
  const u64 start = 4 * (num_items + 2);
  const u64 width = probe.stated_type->width;
  IndexArray<u32> offsets(file, 4, num_items + 1);
  if (start > file.size() || offsets[0] != start || offsets[num_items] != file.size() ||
      (file.size() - start) % width != 0) {
    throw ShardError(file.path(), "its table of ", num_items, " items does not match its ",
                     file.size(), " bytes. It is cut short or damaged. ", kWayOut);
  }
  Layout layout{*probe.stated_type, start, (file.size() - start) / width};
  layout.boundaries = std::make_unique<const OffsetTable>(file, num_items, layout);
  return layout;
}

const Parser kParser("litdata", parse);

}  // namespace

}  // namespace tokenfeed

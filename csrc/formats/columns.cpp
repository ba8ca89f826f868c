#include "formats/columns.h"

#include "base/error.h"
#include "formats/index_array.h"

namespace tokenfeed {
namespace {

constexpr std::string_view kWayOut = "Copy or make it again.";

u64 count_entries(const File& file, u64 offset, u64 entry_bytes) {
  if (file.size() < offset || (file.size() - offset) % entry_bytes != 0) {
    throw ShardError(file.path(), "its ", file.size(), " bytes are not a whole number of entries ",
                     "of ", entry_bytes, " bytes, so it is cut short or damaged. ", kWayOut);
  }
  return (file.size() - offset) / entry_bytes;
}

[[noreturn]] void throw_mismatch(const File& data, u64 num_tokens, std::string_view companion,
                                 u64 promised) {
  throw ShardError(data.path(), "it has ", num_tokens, " tokens, but ", companion, " covers ",
                   promised, ". One of them was cut short, or they don't belong together, or ",
                   "dtype is wrong. Copy or make both again.");
}

class DocumentEnds final : public StoredBoundaries {
 public:
  explicit DocumentEnds(PositionColumn ends) : ends_(std::move(ends)) {}

  void find_starts(Range tokens, u64 base, std::vector<u64>& starts) const override {
    if (tokens.contains(0)) starts.push_back(base);
    ends_.find(tokens, base, starts);
  }

 private:
  PositionColumn ends_;
};

}  // namespace

PositionColumn::PositionColumn(const Bytes& bytes, IoMode io, u64 num_tokens)
    : file_(File::open(bytes, io)),
      offset_(bytes.offset),
      size_(count_entries(*file_, offset_, sizeof(u64))),
      num_tokens_(num_tokens) {}

u64 PositionColumn::last() const {
  return size_ == 0 ? 0 : IndexArray<u64>(*file_, offset_, size_)[size_ - 1];
}

void PositionColumn::find(Range tokens, u64 base, std::vector<u64>& found) const {
  IndexArray<u64> positions(*file_, offset_, size_);
  const u64 first = positions.lower_bound(tokens.begin, num_tokens_);
  // The two entries before `first` are only checked: damage there would have misled the search.
  for (u64 i = first - std::min<u64>(first, 2); i < size_; ++i) {
    const u64 position = positions[i];
    const u64 next = i + 1 < size_ ? positions[i + 1] : num_tokens_;
    if (position > next || next > num_tokens_) {
      throw ShardError(file_->path(), "entry ", i, " is token ", position, " and the next is ",
                       next, ", of ", num_tokens_, " tokens. The index is damaged. ", kWayOut);
    }
    if (position >= tokens.end) break;
    if (i >= first) found.push_back(base + position);
  }
}

std::unique_ptr<const StoredBoundaries> boundaries_from_ends(const Bytes& ends, IoMode io,
                                                             const File& data, u64 num_tokens) {
  PositionColumn column(ends, io, num_tokens);
  if (column.last() != num_tokens) throw_mismatch(data, num_tokens, ends.path, column.last());
  return std::make_unique<const DocumentEnds>(std::move(column));
}

WeightColumn::WeightColumn(const Bytes& bytes, Kind kind, IoMode io, const File& data,
                           u64 num_tokens)
    : file_(File::open(bytes, io)), offset_(bytes.offset), kind_(kind) {
  const u64 count = count_entries(*file_, offset_, bytes_of({0, 1}).size());
  if (count != num_tokens) throw_mismatch(data, num_tokens, bytes.path, count);
}

Range WeightColumn::bytes_of(Range tokens) const {
  const u64 width = kind_ == Kind::kFlags ? 1 : sizeof(float);
  return {offset_ + tokens.begin * width, offset_ + tokens.end * width};
}

void WeightColumn::decode(Range tokens, const std::byte* bytes, float* out) const {
  const u64 count = tokens.size();
  if (kind_ == Kind::kFloats) {
    std::memcpy(out, bytes, count * sizeof(float));
  } else {
    std::copy_n(reinterpret_cast<const u8*>(bytes), count, out);
  }
  const float highest = kind_ == Kind::kFlags ? 1 : std::numeric_limits<float>::max();
  const auto is_bad = [highest](float weight) { return !((weight >= 0) & (weight <= highest)); };
  if (std::count_if(out, out + count, is_bad) == 0) return;
  const float* const bad = std::find_if(out, out + count, is_bad);
  throw ShardError(file_->path(), "token ", tokens.begin + static_cast<u64>(bad - out),
                   " has the weight ", std::to_string(*bad), ", but it must be ",
                   kind_ == Kind::kFlags ? "0 or 1" : "finite and not negative",
                   ". The file is damaged, or is not a loss mask. ", kWayOut);
}

PairColumn::PairColumn(const Bytes& bytes, IoMode io, u64 num_tokens)
    : file_(File::open(bytes, io)),
      size_(count_entries(*file_, 0, sizeof(Pair))),
      num_tokens_(num_tokens) {
  const Pair first = size_ > 0 ? IndexArray<Pair>(*file_, 0, size_)[0] : Pair{num_tokens};
  if (first.start != 0) {
    throw ShardError(file_->path(), "no pair starts at token 0, so it is damaged. ", kWayOut);
  }
  has_logps_ = first.has_logps();
}

void PairColumn::find(Range tokens, u64 base, std::vector<Pair>& found) const {
  IndexArray<Pair> pairs(*file_, 0, size_);
  const u64 first = pairs.lower_bound(tokens.begin, num_tokens_);
  for (u64 i = first - (first > 0); i < size_; ++i) {
    Pair pair = pairs[i];
    const u64 next = i + 1 < size_ ? pairs[i + 1].start : num_tokens_;
    if (pair.start >= next || next > num_tokens_ || next - pair.start != pair.size() ||
        pair.prompt_length >= std::min(pair.lengths[0], pair.lengths[1]) ||
        pair.has_logps() != has_logps_) {
      throw ShardError(file_->path(), "pair ", i, " does not fit between its neighbours, or has ",
                       "no completion. The file is damaged. ", kWayOut);
    }
    if (pair.start >= tokens.end) break;
    pair.start += base;
    if (i >= first) found.push_back(pair);
  }
}

}  // namespace tokenfeed

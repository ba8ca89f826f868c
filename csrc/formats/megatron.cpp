// Megatron pairs: bare tokens in X.bin, and in X.idx a header followed by each sequence's length,
// each sequence's byte offset, and the number of each document's first sequence. fairseq's
// index has the same magic, but no documents.

#include "base/error.h"
#include "base/interrupt.h"
#include "formats/index_array.h"
#include "formats/parser.h"

namespace tokenfeed {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kMagic = "MMIDIDX\0\0"sv;
constexpr u64 kMegatronHeaderBytes = 34;
constexpr u64 kFairseqHeaderBytes = 26;
constexpr std::string_view kWayOut = "Copy or make the .bin and .idx pair again.";

/// A parsed .idx file. The constructor checks only what takes constant time: the header, the sizes,
/// and the first and last entries. Every other entry is checked when it is used.
class MegatronIndex final : public Sequences {
 public:
  MegatronIndex(const Bytes& index, const File& data, IoMode io)
      : file_(File::open(index, io)), data_bytes_(data.size()) {
    parse_header();
    check_extent(data);
  }

  TokenType type() const { return type_; }
  bool is_fairseq() const { return header_bytes_ == kFairseqHeaderBytes; }

  void find_starts(Range tokens, u64 base, std::vector<u64>& starts) const override {
    Arrays arrays = open_arrays();
    u64 sequence = arrays.offsets.lower_bound(tokens.begin * type_.width, data_bytes_);
    if (sequence > 0) check_sequence(arrays, sequence - 1);
    // Usually each document is one sequence, so documents[i] == i and no search is needed.
    const bool is_plain = 0 < sequence && sequence < num_entries_ &&
                          arrays.documents[sequence] == sequence &&
                          arrays.documents[sequence - 1] < sequence;
    u64 entry = is_plain ? sequence : arrays.documents.lower_bound(sequence, num_sequences_);
    if (entry > 0) check_document(arrays, entry - 1);
    if (entry < num_entries_) check_document(arrays, entry);
    for (; sequence < num_sequences_; ++sequence) {
      check_sequence(arrays, sequence);
      const u64 start = arrays.offsets[sequence] / type_.width;
      if (start >= tokens.end) break;
      // Sequences beyond the last entry of `documents` are in no finished document, so each of them
      // counts as a document of its own.
      bool opens_document = entry == num_entries_;
      while (entry < num_entries_ && arrays.documents[entry] == sequence) {
        opens_document = true;
        if (++entry < num_entries_) check_document(arrays, entry);
      }
      if (opens_document) starts.push_back(base + start);
    }
  }

  u64 size() const override { return num_sequences_; }

  Range tokens_of(u64 sequence) const override {
    const u64 at = header_bytes_ + 4 * num_sequences_ + 8 * sequence;
    const Range bytes{file_->at<u64>(at),
                      sequence + 1 < num_sequences_ ? file_->at<u64>(at + 8) : data_bytes_};
    if (bytes.begin > bytes.end || bytes.end > data_bytes_) {
      throw ShardError(file_->path(), "sequence ", sequence, " has changed since it was checked. ",
                       kWayOut);
    }
    return {bytes.begin / type_.width, bytes.end / type_.width};
  }

  void read_lengths(u32* out) const override {
    constexpr u64 kStep = 1 << 14;
    Scratch scratch;
    u64 expected = 0;
    for (u64 first = 0; first < num_sequences_; first += kStep) {
      check_interrupt();
      const u64 count = std::min(kStep, num_sequences_ - first);
      const u64 lengths = header_bytes_ + 4 * first;
      const u64 offsets = header_bytes_ + 4 * num_sequences_ + 8 * first;
      file_->read({lengths, lengths + 4 * count}, reinterpret_cast<std::byte*>(out + first));
      // A quick test, without branches, for a wrong offset or a negative length. If it finds one,
      // `check_sequence` below says which.
      u64 wrong = 0;
      file_->visit({offsets, offsets + 8 * count}, scratch, [&](const std::byte* stored) {
        for (u64 i = 0; i < count; ++i) {
          wrong |= (load<u64>(stored + 8 * i) ^ expected) | out[first + i] >> 31;
          expected += out[first + i] * type_.width;
        }
      });
      Arrays arrays = open_arrays();
      for (u64 i = first - (first > 0); wrong && i < first + count; ++i) check_sequence(arrays, i);
    }
  }

 private:
  // The file's offsets and document entries are signed. They are read as unsigned, so that a
  // negative one fails the checks as too large.
  struct Arrays {
    IndexArray<i32> lengths;
    IndexArray<u64> offsets;
    IndexArray<u64> documents;
  };

  Arrays open_arrays() const {
    return {{*file_, header_bytes_, num_sequences_},
            {*file_, header_bytes_ + 4 * num_sequences_, num_sequences_},
            {*file_, header_bytes_ + 12 * num_sequences_, num_entries_}};
  }

  void parse_header() {
    const std::string& path = file_->path();
    const std::string header = file_->head(kMegatronHeaderBytes);
    if (header.starts_with("TNTIDX")) {
      throw ShardError(path, "this is the legacy TNTIDX index. Preprocess the data again with ",
                       "the mmap implementation.");
    }
    if (header.size() < kFairseqHeaderBytes || !header.starts_with(kMagic)) {
      throw ShardError(path, "the file does not start with the magic MMIDIDX and a whole header. ",
                       kWayOut, " To read the .bin without it, pass format=\"raw\" and dtype.");
    }
    if (const u64 version = field_at<u64>(header, 9); version != 1) {
      throw ShardError(path, "the index has version ", version, ", not 1. ", kWayOut);
    }
    type_ = type_of_code(*file_, field_at<u8>(header, 17));
    num_sequences_ = field_at<u64>(header, 18);
    if (file_->size() == kFairseqHeaderBytes + 12 * u128{num_sequences_}) {
      header_bytes_ = kFairseqHeaderBytes;
      return;
    }
    if (header.size() == header_bytes_) num_entries_ = field_at<u64>(header, 26);
    const u128 promised = header_bytes_ + 12 * u128{num_sequences_} + 8 * u128{num_entries_};
    // Multimodal datasets add a byte per sequence, which no header field announces.
    if (file_->size() == promised || file_->size() == promised + num_sequences_) return;
    throw ShardError(path, "the header promises ", num_sequences_, " sequences and ", num_entries_,
                     " document entries, which does not match the file's ", file_->size(),
                     " bytes. It is cut short or damaged. ", kWayOut);
  }

  void check_extent(const File& data) const {
    Arrays arrays = open_arrays();
    u128 promised = 0;
    if (num_sequences_ > 0) {
      const u64 last = num_sequences_ - 1;
      promised = arrays.offsets[last] + u128{static_cast<u32>(arrays.lengths[last])} * type_.width;
    }
    if (promised != data_bytes_ || data_bytes_ % type_.width != 0) {
      throw ShardError(data.path(), "its index ", file_->path(), " promises ",
                       static_cast<u64>(std::min<u128>(promised, kUnlimited)), " bytes of ",
                       type_.name(), " tokens, but the file has ", data_bytes_, ". It was cut ",
                       "short, or the two don't belong together. ", kWayOut);
    }
    if ((num_sequences_ > 0 && arrays.offsets[0] != 0) ||
        (num_entries_ > 0 && arrays.documents[0] != 0)) {
      throw ShardError(file_->path(), "the first sequence or document does not start at 0. ",
                       kWayOut);
    }
    if (num_entries_ > 0) check_document(arrays, num_entries_ - 1);
  }

  void check_sequence(Arrays& arrays, u64 i) const {
    const i32 length = arrays.lengths[i];
    const u64 offset = arrays.offsets[i];
    const u64 next = i + 1 < num_sequences_ ? arrays.offsets[i + 1] : data_bytes_;
    if (length < 0 || offset > next || next > data_bytes_ || offset % type_.width != 0 ||
        next - offset != static_cast<u64>(length) * type_.width) {
      throw ShardError(file_->path(), "sequence ", i, " has ", length, " tokens from byte ",
                       static_cast<i64>(offset), ", but the next one starts at byte ",
                       static_cast<i64>(next), ". The index is damaged. ", kWayOut);
    }
  }

  void check_document(Arrays& arrays, u64 i) const {
    const u64 first = arrays.documents[i];
    const u64 next = i + 1 < num_entries_ ? arrays.documents[i + 1] : num_sequences_;
    if (first > next || next > num_sequences_) {
      throw ShardError(file_->path(), "document ", i, " runs from sequence ",
                       static_cast<i64>(first), " to ", static_cast<i64>(next), " of ",
                       num_sequences_, ". The index is damaged. ", kWayOut);
    }
  }

  std::unique_ptr<const File> file_;
  u64 data_bytes_;
  TokenType type_;
  u64 header_bytes_ = kMegatronHeaderBytes;
  u64 num_sequences_ = 0;
  u64 num_entries_ = 0;
};

Layout parse(const Probe& probe) {
  auto index =
      std::make_unique<const MegatronIndex>(probe.source.index.value(), probe.file, probe.io);
  const TokenType type = index->type();
  const std::string_view name = index->is_fairseq() ? "fairseq" : "";
  return {type, 0, probe.file.size() / type.width, std::move(index), "", name};
}

const Parser kParser("megatron", parse);

}  // namespace

TokenType type_of_code(const File& file, int code) {
  constexpr std::pair<int, TokenType> kCodes[] = {{1, {1, false}}, {2, {1, true}},  {3, {2, true}},
                                                  {4, {4, true}},  {5, {8, true}},  {8, {2, false}},
                                                  {9, {4, false}}, {10, {8, false}}};
  for (const auto& [known, type] : kCodes) {
    if (known == code) return type;
  }
  throw ShardError(file.path(), "the dtype code is ", code, ", but tokens need an integer type ",
                   "(1 to 5 or 8 to 10). Copy or make the file again.");
}

}  // namespace tokenfeed

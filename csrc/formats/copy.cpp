#include "formats/copy.h"

#include "base/error.h"
#include "base/interrupt.h"
#include "io/hints.h"
#include "simd/copy.h"

namespace tokenfeed {
namespace {

constexpr u64 kCopiesInStep = 64;
/// The kernel reads ahead in a longer range by itself, into large pages. A hint would make it use
/// small pages, at several times the cost.
constexpr u64 kLongestHinted = 1 << 18;

void hint(const Copy& copy) {
  check_interrupt();
  const Shard& shard = *copy.shard;
  if (shard.is_distant || copy.tokens.size() > kLongestHinted) return;
  if (copy.ids != nullptr) shard.file->will_need(shard.bytes_of(copy.tokens));
  if (copy.weights != nullptr) shard.weights->will_need(copy.tokens);
}

/// Collects reads of files, and makes many together.
class Reading {
 public:
  void add(const File& file, Range bytes, std::byte* out) {
    if (const std::byte* const data = file.in_place()) {
      return moves_.push_back({data + bytes.begin, out, bytes.size()});
    }
    if (&file != file_) read_file();
    file_ = &file;
    reads_.push_back({bytes, out});
  }

  void finish() {
    read_file();
    copy_for_later(moves_);
    moves_.clear();
  }

 private:
  void read_file() {
    if (!reads_.empty()) file_->read(reads_);
    reads_.clear();
  }

  std::vector<Move> moves_;  ///< From files that are mapped.
  const File* file_ = nullptr;
  std::vector<File::Read> reads_;  ///< Of `file_`, which is not.
};

void read_rest(Copy& copy, Reads reads) {
  const Shard& shard = *copy.shard;
  const bool has_positions = reads.boundaries && (shard.layout.boundaries || !copy.ids);
  if (has_positions || shard.pairs) copy.rest = std::make_unique<Copy::Rest>();
  if (shard.pairs) shard.pairs->find(copy.tokens, 0, copy.rest->pairs);
  if (has_positions && shard.layout.boundaries) {
    shard.layout.boundaries->find_starts(copy.tokens, 0, copy.rest->positions);
  } else if (has_positions) {
    shard.delimiters->find(copy.tokens, 0, copy.rest->positions);
  }
}

void read_all(std::span<Copy* const> copies, Reads reads, bool is_local) {
  Hints hints(copies.size(), is_local);
  Reading ids, weights;
  for (u64 first = 0; first < copies.size(); first += kCopiesInStep) {
    check_interrupt();
    hints.before(first, [&](u64 i) { hint(*copies[i]); });
    for (u64 i = first; i < std::min(first + kCopiesInStep, copies.size()); ++i) {
      Copy& copy = *copies[i];
      const Shard& shard = *(copy.shard = &copy.shard->opened());
      if (copy.ids != nullptr) ids.add(*shard.file, shard.bytes_of(copy.tokens), copy.ids);
      if (copy.weights != nullptr) {
        weights.add(shard.weights->file(), shard.weights->bytes_of(copy.tokens), copy.weights);
      }
      read_rest(copy, reads);
    }
    ids.finish();
    weights.finish();
  }
}

}  // namespace

// Scanning a copy for the delimiter is quicker than reading an index of it. So the index serves
// only where it saves the copy, and not behind a URL; see `confirm_indexed_edge`.
u64 Copy::ids_bytes(Reads reads) const {
  const bool is_indexed = shard->kind().layout.boundaries != nullptr ||
                          (shard->delimiters != nullptr && !shard->file->is_remote());
  return reads.ids || (reads.boundaries && !is_indexed) ? shard->bytes_of(tokens).size() : 0;
}

u64 Copy::weights_bytes() const {
  const WeightColumn* const column = shard->kind().weights.get();
  return column != nullptr ? column->bytes_of(tokens).size() : 0;
}

bool gather(std::span<Copy* const> copies, Reads reads, bool is_local) try {
  verified([&] { read_all(copies, reads, is_local); });
  return true;
} catch (const ShardError&) {
  if (copies.size() == 1) {
    copies[0]->rest.reset(new Copy::Rest{{}, {}, std::current_exception()});
    return false;
  }
  // The error belongs only to the batches that need the failing copies, so find out which they are.
  bool is_whole = true;
  for (Copy* const& copy : copies) is_whole &= gather({&copy, 1}, reads, is_local);
  return is_whole;
}

}  // namespace tokenfeed

#include "compat/megatron_order.h"

#include <numeric>

#include "base/error.h"
#include "base/interrupt.h"
#include "compat/numpy_random.h"

namespace tokenfeed {
namespace {

constexpr u64 kStep = 1 << 14;

/// Fills `items` with 0 to `period` - 1, over and over.
void count_up(std::span<u32> items, u64 period) {
  for (u64 at = 0; at < items.size();) {
    check_interrupt();
    const u64 count = std::min({items.size() - at, period - at % period, kStep});
    std::iota(&items[at], &items[at] + count, static_cast<u32>(at % period));
    at += count;
  }
}

void shuffle_in_two(NumpyRandom& random, std::span<u32> items, u64 cut) {
  random.shuffle(items.first(cut));
  random.shuffle(items.subspan(cut));
}

/// Finds where each sample starts. The upper 32 bits of a start are an index into `places`, the
/// shuffled list of sequences, and the lower 32 are the offset in that sequence.
void find_starts(std::span<const u32> places, std::span<const u32> lengths, u64 seq_len,
                 std::span<u64> starts) {
  constexpr u64 kAhead = 48;
  std::vector<u32> gathered(kStep);
  u64 sample = 0;
  u64 offset = 0;  // Where `sample` starts, counted from the start of the current sequence.
  for (u64 first = 0; first < places.size(); first += kStep) {
    check_interrupt();
    const u64 count = std::min(kStep, places.size() - first);
    for (u64 i = 0; i < count; ++i) {
      __builtin_prefetch(&lengths[places[std::min(first + i + kAhead, places.size() - 1)]]);
      gathered[i] = lengths[places[first + i]];
    }
    // If the sample starts `inside` this sequence, go to the next sample, and otherwise to the next
    // sequence. The CPU can't predict which, so this uses bit masks instead of a branch.
    for (u64 i = 0; i < count && sample < starts.size();) {
      const u64 inside = offset < gathered[i];
      starts[sample] = (first + i) << 32 | offset;
      offset += (seq_len & -inside) - (gathered[i] & (inside - 1));
      sample += inside;
      i += 1 - inside;
    }
  }
}

}  // namespace

std::shared_ptr<Memory> build_megatron_order(const MegatronShape& shape,
                                             std::span<const u32> lengths, u32 seed) {
  auto memory = std::make_shared<Memory>(shape.order_bytes());
  const std::span starts(reinterpret_cast<u64*>(memory->data()), shape.samples);
  const std::span samples(reinterpret_cast<u32*>(starts.data() + starts.size()), shape.samples);
  const std::span places(samples.data() + samples.size(), shape.places());
  NumpyRandom random(seed);
  count_up(places, lengths.size());
  shuffle_in_two(random, places, places.size() - (shape.early_samples ? lengths.size() : 0));
  find_starts(places, lengths, shape.seq_len, starts);
  count_up(samples, samples.size());
  shuffle_in_two(random, samples, shape.early_samples.value_or(samples.size()));
  return memory;
}

const Sequences& sequences_of(const Corpus& corpus) {
  const auto* const index =
      dynamic_cast<const Sequences*>(corpus.shards().front().layout.boundaries.get());
  if (corpus.shards().size() != 1 || index == nullptr) {
    throw ShardError(corpus.shards().front().file->path(), "this order needs one Megatron .bin ",
                     "and .idx pair for each source. Name a pair by its prefix.");
  }
  return *index;
}

MegatronOrder::MegatronOrder(Corpus corpus, const MegatronShape& shape, const Bytes& arrays)
    : corpus_(std::move(corpus)), shape_(shape), arrays_(File::open(arrays, IoMode::kAuto)) {
  if (arrays_->size() < shape.order_bytes()) {
    throw ShardError(arrays.path, "the cached order is cut short. Remove it.");
  }
}

void MegatronOrder::append(u64 item, Rows& out) const {
  const auto checked = [this](u64 value, u64 bound) {
    if (value < bound) return value;
    throw ShardError(arrays_->path(), "the order no longer fits ", corpus_.shards()[0].file->path(),
                     ", so one of them has changed. Build the loaders again.");
  };
  const Sequences& index = sequences_of(corpus_);
  const u64 sample = checked(arrays_->at<u32>(8 * size() + 4 * item), size());
  const auto start = arrays_->at<u64>(8 * sample);
  u64 offset = static_cast<u32>(start);
  for (u64 place = start >> 32, missing = shape_.seq_len + 1; missing > 0; ++place, offset = 0) {
    const u64 sequence = arrays_->at<u32>(12 * size() + 4 * checked(place, shape_.places()));
    const Range tokens =
        index.tokens_of(shape_.sequences.begin + checked(sequence, shape_.sequences.size()));
    const u64 length = std::min(missing, tokens.size() - checked(offset, tokens.size() + 1));
    if (length > 0) out.add_piece({tokens.begin + offset, static_cast<u32>(length)});
    missing -= length;
  }
}

}  // namespace tokenfeed

#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define TOKENFEED_HOST_DEVICE __host__ __device__
#else
#define TOKENFEED_HOST_DEVICE
#endif

// The fields of a batch, and the rules that give their values. The host and the CUDA kernel both
// compile this file, so it includes nothing else of ours.
namespace tokenfeed {

/// `kFields` in fields.h gives each field's name and type, in this order. cu_seqlens is the last of
/// the tensors because its length varies: a copy of the buffer can then stop where cu_seqlens ends.
enum Field {
  kInputIds,
  kTargets,
  kLabels,
  kLossWeights,
  kPositionIds,
  kSegmentIds,
  kAttentionMask,
  kSourceIds,
  kReferenceLogps,
  kCuSeqlens,
  kMaxSeqlen,
  kNumTargets,
  kNumLabels,
  kNumFields,
};

inline constexpr std::int64_t kIgnore = -100;  ///< PyTorch's ignore_index.

/// Where each chosen field starts in a batch's buffer.
struct Offsets {
  static constexpr std::uint64_t kAbsent = ~std::uint64_t{0};
  std::uint64_t bytes[kNumFields];

  /// Element `index` of a field, or null if the field was not chosen.
  template <class T>
  TOKENFEED_HOST_DEVICE T* at(void* buffer, Field field, std::uint64_t index) const {
    if (bytes[field] == kAbsent) return nullptr;
    return reinterpret_cast<T*>(static_cast<char*>(buffer) + bytes[field]) + index;
  }
};

/// The slots from `begin` up to `end` of the flattened batch, whose tokens may attend to each
/// other. A segment is never empty, and a batch's segments cover all of its slots.
struct Segment {
  enum Kind : std::uint32_t {
    kPadding,
    kEnded,      ///< Its last token has no target, as at the end of a document.
    kContinued,  ///< Its last token has a target, as where a document is cut.
  };

  std::uint32_t begin;
  std::uint32_t end;
  Kind kind;

  /// The segment's first slot that has a label. Its very first slot has none, as no token comes
  /// before it to predict it from. Padding has no labels at all.
  TOKENFEED_HOST_DEVICE auto labels_begin() const { return kind == kPadding ? end : begin + 1; }

  /// The slot after the segment's last one that has a target. Padding has no targets at all.
  TOKENFEED_HOST_DEVICE auto targets_end() const {
    return kind == kPadding ? begin : end - (kind == kEnded);
  }
};

/// Writes one segment's part of every field that has a value for each slot. `number` says which
/// segment of its row this is, from 0.
///
/// The caller has already copied each token to input_ids and labels, and the token that follows it
/// to targets. `out` does the writing: `AllSlots` on the host writes whole ranges, and `OneSlot` on
/// the GPU only the slot of its thread. Each value must have its field's own type, as `out` takes
/// the size of an element from it.
template <class Id, class Out>
TOKENFEED_HOST_DEVICE void write_segment(Segment segment, std::int32_t number, Id pad_id,
                                         Id first_position, Out out) {
  const auto [begin, end, kind] = segment;
  if (kind == Segment::kPadding) out.set(kInputIds, begin, end, pad_id);
  out.set(kTargets, segment.targets_end(), end, kIgnore);
  out.set(kLabels, begin, segment.labels_begin(), kIgnore);
  out.set(kLossWeights, begin, segment.targets_end(), 1.0f);
  out.set(kLossWeights, segment.targets_end(), end, 0.0f);
  out.count(kPositionIds, begin, end, first_position);
  out.set(kSegmentIds, begin, end, number);
  out.set(kAttentionMask, begin, end, kind != Segment::kPadding);
}

}  // namespace tokenfeed

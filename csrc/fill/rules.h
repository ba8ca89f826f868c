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
  kSeqIdx,
  kAttentionMask,
  kPairIds,
  kDocumentNumbers,
  kSourceIds,
  kSideLogps,
  kReferenceLogps,
  kCuSeqlensUnpadded,
  kCuSeqlens,
  kMaxSeqlen,
  kNumTargets,
  kNumLabels,
  kNumPairs,
  kNumItems,
  kNumFields,
};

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

/// The slots from `begin` up to `end` of the flattened batch, which lie in one segment and are all
/// tokens or all padding. A span is never empty, and a batch's spans cover all of its slots.
///
/// Most segments are one span. With pad_segments_to=4, the segment `11 12 2 0` is two: `11 12 2`
/// and `0`. Excluded tokens within a segment are a span too, and so is each part of a cut document.
struct Span {
  enum Kind : std::uint32_t {
    kEnded,      ///< Its last token has no target, as at the end of a document.
    kContinued,  ///< Its last token has a target, as where a document is cut.
    kPadding,
    kRounding,  ///< The padding that makes its segment's length a multiple of pad_segments_to.
  };

  std::uint32_t begin;
  std::uint32_t end;
  Kind kind;
  std::uint32_t segment_begin;

  TOKENFEED_HOST_DEVICE bool starts_segment() const { return begin == segment_begin; }
  TOKENFEED_HOST_DEVICE bool has_tokens() const { return kind < kPadding; }

  /// The span's first slot that has a label. Its very first slot has none, as no token comes
  /// before it to predict it from. Padding has no labels at all.
  TOKENFEED_HOST_DEVICE auto labels_begin() const { return has_tokens() ? begin + 1 : end; }

  /// The slot after the span's last one that has a target. Padding has no targets at all.
  TOKENFEED_HOST_DEVICE auto targets_end() const {
    return has_tokens() ? end - (kind == kEnded) : begin;
  }
};

/// Which segment of its row, and of the batch, a span lies in. Both count from 0.
struct SegmentNumber {
  std::int32_t in_row;
  std::int32_t in_batch;
};

/// The Loader's arguments of these names.
struct Constants {
  std::int64_t pad_id;
  std::int64_t first_position;
  std::int64_t ignore_index;
};

/// Writes one span of every field that has a value for each slot. `Id` is the type of input_ids.
///
/// The caller has already copied each token to input_ids and labels, and the token that follows it
/// to targets. `out` does the writing: `PartSlots` on the host writes whole ranges, and `OneSlot`
/// on the GPU only the slot of its thread. Each value must have its field's own type, as `out`
/// takes the size of an element from it.
template <class Id, class Out>
TOKENFEED_HOST_DEVICE void write_span(Span span, SegmentNumber number, Constants constants,
                                      Out out) {
  const auto [begin, end, kind, segment_begin] = span;
  if (!span.has_tokens()) out.set(kInputIds, begin, end, static_cast<Id>(constants.pad_id));
  out.set(kTargets, span.targets_end(), end, constants.ignore_index);
  out.set(kLabels, begin, span.labels_begin(), constants.ignore_index);
  out.set(kLossWeights, begin, span.targets_end(), 1.0f);
  out.set(kLossWeights, span.targets_end(), end, 0.0f);
  out.count(kPositionIds, begin, end,
            static_cast<Id>(constants.first_position + (begin - segment_begin)));
  out.set(kSegmentIds, begin, end, number.in_row);
  out.set(kSeqIdx, begin, end, number.in_batch);
  out.set(kAttentionMask, begin, end, span.has_tokens());
}

}  // namespace tokenfeed

#pragma once

#include "fill/rules.h"

// The compact form of a batch, which `cuda_expand` sends to the GPU instead of the fields, and the
// code that writes the fields from it. The host compiles this too, so that it can be tested without
// a GPU.
//
// A compact buffer holds three arrays:
// - each slot's token, in the type that the files have;
// - a `CompactRow` for each row, and an extra one whose `first_span` is the number of spans;
// - the batch's `CompactSpan`s.
namespace tokenfeed {

struct CompactRow {
  std::uint32_t first_span;
  std::int32_t source;
};

/// A `Span`. Its `begin` is the `end` of the span before it. 30 bits are enough for `end`, as a
/// batch has at most 2^28 slots.
struct CompactSpan {
  std::uint32_t end : 30;
  Span::Kind kind : 2;
  std::uint32_t segment;     ///< Its segment's number in the batch.
  std::int32_t last_target;  ///< The id that follows its last token, if it is kContinued.
};

/// A binary search: the first span from `first` up to `last` for which `fits` holds, or `last`.
template <class Fn>
TOKENFEED_HOST_DEVICE const CompactSpan* first_span(const CompactSpan* first,
                                                    const CompactSpan* last, Fn fits) {
  while (first < last) {
    const CompactSpan* const middle = first + (last - first) / 2;
    if (fits(*middle)) {
      last = middle;
    } else {
      first = middle + 1;
    }
  }
  return first;
}

/// The sizes and offsets that are the same for all of a loader's batches.
struct Expansion {
  std::uint64_t batch_size, seq_len, token_width;
  std::uint64_t rows_offset, spans_offset;  ///< In the compact buffer.
  Offsets fields;                           ///< In the buffer that the fields go to.
  Constants constants;
  bool token_is_signed, wide_ids;
};

/// The `out` of `write_span` on the GPU. Each thread runs the rules for its whole span, but
/// this writes only the thread's own element, `index`, of each field.
struct OneSlot {
  const Offsets& fields;
  void* buffer;
  std::uint64_t index;

  template <class T>
  TOKENFEED_HOST_DEVICE void set(Field field, std::uint64_t begin, std::uint64_t end,
                                 T value) const {
    T* const element = fields.at<T>(buffer, field, index);
    if (element != nullptr && begin <= index && index < end) *element = value;
  }

  template <class T>
  TOKENFEED_HOST_DEVICE void count(Field field, std::uint64_t begin, std::uint64_t end,
                                   T first) const {
    set(field, begin, end, static_cast<T>(first + static_cast<T>(index - begin)));
  }
};

/// Writes the fields of one batch from its compact form. Call it once with each index below
/// `size()`, in any order; on the GPU, each call is one thread.
struct Expander {
  Expansion layout;
  const unsigned char* compact;
  unsigned char* buffer;
  /// How many segments cu_seqlens lists: max_segments if that is set, and otherwise the batch's own
  /// number.
  std::uint64_t listed;

  TOKENFEED_HOST_DEVICE std::uint64_t size() const {
    const std::uint64_t slots = layout.batch_size * layout.seq_len;
    return slots > listed ? slots : listed + 1;
  }

  TOKENFEED_HOST_DEVICE void operator()(std::uint64_t index) const {
    const auto* rows = reinterpret_cast<const CompactRow*>(compact + layout.rows_offset);
    const auto* spans = reinterpret_cast<const CompactSpan*>(compact + layout.spans_offset);
    const auto begin_of = [=](const CompactSpan* span) -> std::uint32_t {
      return span == spans ? 0 : span[-1].end;
    };
    // Where a segment begins, if that is among the spans from `first` up to `last`. For a number
    // past the last segment, which max_segments can ask for, it is where that one ends.
    const auto edge = [=](std::uint64_t segment, const CompactSpan* first,
                          const CompactSpan* last) {
      return begin_of(first_span(first, last, [=](CompactSpan s) { return s.segment >= segment; }));
    };
    const OneSlot out{layout.fields, buffer, index};
    if (index <= listed) {
      const std::uint32_t entry = edge(index, spans, spans + rows[layout.batch_size].first_span);
      out.set(kCuSeqlens, 0, listed + 1, entry);
      out.set(kCuSeqlensUnpadded, 0, listed + 1, entry);
    }
    if (index < layout.batch_size) out.set(kSourceIds, 0, layout.batch_size, rows[index].source);
    if (index >= layout.batch_size * layout.seq_len) return;

    const CompactRow* const row = rows + index / layout.seq_len;
    const CompactSpan* const first = spans + row->first_span;
    const CompactSpan* const own =
        first_span(first, spans + row[1].first_span, [=](CompactSpan s) { return s.end > index; });
    const Span span{begin_of(own), own->end, own->kind, edge(own->segment, first, own)};
    const SegmentNumber number{static_cast<std::int32_t>(own->segment - first->segment),
                               static_cast<std::int32_t>(own->segment)};
    layout.wide_ids ? write<std::int64_t>(span, number, own->last_target, out)
                    : write<std::int32_t>(span, number, own->last_target, out);
  }

  template <class Id>
  TOKENFEED_HOST_DEVICE void write(Span span, SegmentNumber number, std::int64_t last_target,
                                   OneSlot out) const {
    const std::uint32_t begin = span.begin, end = span.end;
    if (span.has_tokens()) {
      out.set(kInputIds, begin, end, static_cast<Id>(token(out.index)));
      out.set(kLabels, begin, end, token(out.index));
      out.set(kTargets, begin, end, out.index + 1 < end ? token(out.index + 1) : last_target);
    }
    write_span<Id>(span, number, layout.constants, out);
  }

  template <class Signed, class Unsigned>
  TOKENFEED_HOST_DEVICE std::int64_t token_as(std::uint64_t index) const {
    const Unsigned bits = reinterpret_cast<const Unsigned*>(compact)[index];
    return layout.token_is_signed ? std::int64_t{static_cast<Signed>(bits)} : std::int64_t{bits};
  }

  TOKENFEED_HOST_DEVICE std::int64_t token(std::uint64_t index) const {
    if (layout.token_width == 1) return token_as<std::int8_t, std::uint8_t>(index);
    if (layout.token_width == 2) return token_as<std::int16_t, std::uint16_t>(index);
    return token_as<std::int32_t, std::uint32_t>(index);
  }
};

}  // namespace tokenfeed

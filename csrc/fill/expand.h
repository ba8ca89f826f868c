#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define TOKENFEED_HOST_DEVICE __host__ __device__
#else
#define TOKENFEED_HOST_DEVICE
#endif

// A compact batch, and how each element of its fields follows from it. The CUDA kernel and the host
// share this file, so it uses nothing of the library's.
namespace tokenfeed {

struct CompactRow {
  std::int32_t first_segment;
  std::int32_t tokens;
  std::int32_t source;
};

struct CompactSegment {
  std::int32_t end;          ///< In the flattened batch.
  std::int32_t last_target;  ///< Its other targets are the tokens that follow.
};

/// A compact block has the narrow tokens of every slot, then a `CompactRow` for each row and one
/// more, then the segments.
struct Expansion {
  static constexpr std::int64_t kAbsent = -1;

  std::int64_t batch_size, seq_len, pad_id;
  std::int64_t token_width, token_is_signed, wide_ids;
  std::int64_t rows_offset, segments_offset;
  /// The fields' offsets in the expanded block.
  std::int64_t input_ids, targets, labels, loss_weights, position_ids, segment_ids, attention_mask,
      source_ids, cu_seqlens;
};

/// One call of the expansion. Each `index` below `size()` writes its own elements.
struct Expander {
  Expansion layout;
  const unsigned char* compact;
  unsigned char* block;
  std::int64_t segments;  ///< As cu_seqlens shows them, which may be more than there are.

  TOKENFEED_HOST_DEVICE std::int64_t size() const {
    const std::int64_t slots = layout.batch_size * layout.seq_len;
    return slots > segments ? slots : segments + 1;
  }

  TOKENFEED_HOST_DEVICE void operator()(std::int64_t index) const {
    const auto* rows = reinterpret_cast<const CompactRow*>(compact + layout.rows_offset);
    const auto* table = reinterpret_cast<const CompactSegment*>(compact + layout.segments_offset);
    if (index <= segments) {
      const std::int64_t count = rows[layout.batch_size].first_segment;
      const std::int64_t before = index < count ? index : count;
      put<std::int32_t>(layout.cu_seqlens, index, before == 0 ? 0 : table[before - 1].end);
    }
    if (index < layout.batch_size) put<std::int32_t>(layout.source_ids, index, rows[index].source);
    if (index >= layout.batch_size * layout.seq_len) return;

    const std::int64_t row = index / layout.seq_len;
    std::int32_t segment = rows[row].first_segment;
    for (std::int32_t last = rows[row + 1].first_segment - 1; segment < last;) {
      const std::int32_t middle = segment + (last - segment) / 2;
      if (table[middle].end > index) {
        last = middle;
      } else {
        segment = middle + 1;
      }
    }
    constexpr std::int64_t ignore = -100;
    const bool is_real = index - row * layout.seq_len < rows[row].tokens;
    const std::int64_t position = index - (segment == 0 ? 0 : table[segment - 1].end);
    const std::int64_t id = is_real ? token(index) : layout.pad_id;
    std::int64_t target = ignore;
    if (is_real) {
      target = index + 1 < table[segment].end ? token(index + 1) : table[segment].last_target;
    }
    put_id(layout.input_ids, index, id);
    put<std::int64_t>(layout.targets, index, target);
    put<std::int64_t>(layout.labels, index, is_real && position > 0 ? id : ignore);
    put<float>(layout.loss_weights, index, target != ignore);
    put_id(layout.position_ids, index, position);
    put<std::int32_t>(layout.segment_ids, index, segment - rows[row].first_segment);
    put<bool>(layout.attention_mask, index, is_real);
  }

  template <class T, class Value>
  TOKENFEED_HOST_DEVICE void put(std::int64_t offset, std::int64_t index, Value value) const {
    if (offset != Expansion::kAbsent) {
      reinterpret_cast<T*>(block + offset)[index] = static_cast<T>(value);
    }
  }

  TOKENFEED_HOST_DEVICE void put_id(std::int64_t offset, std::int64_t index,
                                    std::int64_t id) const {
    layout.wide_ids ? put<std::int64_t>(offset, index, id) : put<std::int32_t>(offset, index, id);
  }

  template <class Signed, class Unsigned>
  TOKENFEED_HOST_DEVICE std::int64_t token_as(std::int64_t index) const {
    const Unsigned bits = reinterpret_cast<const Unsigned*>(compact)[index];
    return layout.token_is_signed ? std::int64_t{static_cast<Signed>(bits)} : std::int64_t{bits};
  }

  TOKENFEED_HOST_DEVICE std::int64_t token(std::int64_t index) const {
    if (layout.token_width == 1) return token_as<std::int8_t, std::uint8_t>(index);
    if (layout.token_width == 2) return token_as<std::int16_t, std::uint16_t>(index);
    return token_as<std::int32_t, std::uint32_t>(index);
  }
};

}  // namespace tokenfeed

#include "fill/tokens.h"

#include "base/error.h"

namespace tokenfeed {
namespace {

/// Calls `fn(piece, slot, part)` for each run of a row's tokens that lies in one of the parts and
/// is consecutive in the corpus. `slot` is that of its first token. Where a part ends just before
/// such a run, `piece` is empty: the part may need that token as its last target.
template <class Fn>
void for_each_in(std::span<const Part> parts, const CutRow& row, Fn&& fn) {
  u32 at = row.first;
  for_each_joined(row.pieces, [&](const Piece& joined) {
    const u32 begin = std::exchange(at, at + joined.length);
    while (!parts.empty() && parts.front().end < begin) parts = parts.subspan(1);
    if (joined.start == kBlank) return;
    for (const Part& part : parts) {
      if (part.begin >= at) return;
      const u32 from = std::max(begin, part.begin);
      const u32 until = std::min(at, part.end);
      fn(Piece{joined.start + (from - begin), until - from, until < at || joined.continues}, from,
         part);
    }
  });
}

}  // namespace

template <class Id>
void TokenCopier::copy(const CutRow& row, std::span<const Part> parts, Id* ids, i64* targets,
                       i64* labels) {
  if (row.tokens == 0 || (ids == nullptr && targets == nullptr && labels == nullptr)) return;
  const Kernels& kernels = row.corpus->kernels();
  const u64 width = row.corpus->type().width;
  const Span* span = row.spans.data();
  for_each_in(parts, row, [&](const Piece& piece, u32 slot, const Part& part) {
    // If the piece starts inside a span, its first token is the target of the slot before it.
    while (span->end <= slot) ++span;
    const bool is_target = targets != nullptr && std::max(span->begin, part.begin) < slot;
    if (piece.length == 0 && !is_target) return;
    const u64 at = part.element_of(slot);
    const Range range{piece.start, piece.end() + (targets != nullptr && piece.continues)};
    read(*row.corpus, range, [&](const std::byte* tokens) {
      if (ids != nullptr) kernels.widen(tokens, piece.length, ids + at);
      if (labels != nullptr) kernels.widen(tokens, piece.length, labels + at);
      if (is_target) kernels.widen(tokens, 1, targets + at - 1);
      if (targets != nullptr) kernels.widen(tokens + width, range.size() - 1, targets + at);
    });
  });
  // Only the drop-ins have such rows, and they are never sliced.
  if (const std::optional<u64> last = row.row.last_target; last && targets != nullptr) {
    i64* const out = targets + row.first + row.tokens - 1;
    read(*row.corpus, {*last, *last + 1},
         [&](const std::byte* token) { kernels.widen(token, 1, out); });
  }
}

template void TokenCopier::copy(const CutRow&, std::span<const Part>, i32*, i64*, i64*);
template void TokenCopier::copy(const CutRow&, std::span<const Part>, i64*, i64*, i64*);

void TokenCopier::copy_compact(const CutRow& row, std::byte* batch, CompactSpan* span) {
  const u64 width = spec_.compact->width;
  u64 at = row.first;
  for (const Piece& piece : row.pieces) {
    if (span->end == at) ++span;
    read(*row.corpus, {piece.start, piece.end() + piece.continues}, [&](const std::byte* tokens) {
      std::memcpy(batch + at * width, tokens, piece.length * width);
      const std::byte* const next = tokens + piece.length * width;
      if (piece.continues) row.corpus->kernels().widen(next, 1, &span->last_target);
    });
    at += piece.length;
  }
}

/// Refuses ids outside the vocabulary, and ids that the batch's dtype would wrap. Notes a
/// negative id that is not refused.
void TokenCopier::check_ids(const Corpus& corpus, Range range, const std::byte* tokens) {
  const TokenType type = corpus.type();
  const TokenType out{spec_.layout.shape().wide_ids && !spec_.compact ? 8u : 4u, true};
  const std::optional<u64> vocab_size = corpus.vocabulary().size;
  if (!vocab_size && type.max_id() <= out.max_id()) {
    // `highest` reads ids as unsigned, so a negative one is above every other.
    saw_negative_id_ |=
        type.is_signed && corpus.kernels().highest(tokens, range.size()) > type.max_id();
    return;
  }
  const u64 highest = std::min({vocab_size.value_or(kUnlimited) - 1, type.max_id(), out.max_id()});
  if (corpus.kernels().highest(tokens, range.size()) <= highest) return;

  u64 i = 0;
  while (i + 1 < range.size() && corpus.kernels().highest(tokens + i * type.width, 1) <= highest)
    ++i;
  const std::string id = with_token_type(
      type, [&]<class T>(T) { return std::to_string(load<T>(tokens + i * type.width)); });
  const Extent place = corpus.locate(range.begin + i);
  const std::string found = message("token ", place.tokens.begin, " has id ", id);
  if (vocab_size && *vocab_size - 1 <= out.max_id()) {
    throw ShardError(
        place.shard.file->path(), found, ", outside vocab_size=", std::to_string(*vocab_size),
        ". Check vocab_size, the dtype (", type.name(), ") and which tokenizer made the file.");
  }
  throw ShardError(place.shard.file->path(), found, ", which a batch of ", out.name(),
                   " can't hold as an id. Check the corpus's dtype (", type.name(), ")",
                   out.width == 4 ? ", or use dtype=torch.int64, without cuda_expand." : ".");
}

}  // namespace tokenfeed

#include "fill/tokens.h"

#include "base/error.h"

namespace tokenfeed {

constexpr u64 kPage = 4096;

void TokenCopier::expect(const Rows& rows, u64 index, bool after_another) {
  next_row_ = nullptr;
  if (index >= rows.size()) return;
  const Corpus& corpus = corpus_of(rows.row(index), corpora_);
  const std::span<const Piece> pieces = rows.pieces(index);
  // For a row of one piece, it is quickest to let `copy` prefetch it while copying the row before.
  if (after_another && pieces.size() == 1 && pieces[0].length > 0) {
    next_row_ = corpus.address_of(pieces[0].start);
    return;
  }
  for_each_joined(pieces, [&](const Piece& joined) {
    const std::byte* const first = joined.length > 0 ? corpus.address_of(joined.start) : nullptr;
    const u64 bytes =
        first == nullptr ? 0 : std::min(joined.length * corpus.type().width, kPage / 2);
    for (u64 at = 0; at < bytes; at += 64) __builtin_prefetch(first + at, 0, 2);
  });
}

template <class Id>
void TokenCopier::copy(const CutRow& row, Id* ids, i64* targets, i64* labels) {
  if (row.tokens == 0 || (ids == nullptr && targets == nullptr && labels == nullptr)) return;
  const Kernels& kernels = row.corpus->kernels();
  const u64 width = row.corpus->type().width;
  const Segment* segment = row.segments.data();
  u64 at = 0;
  for_each_joined(row.pieces, [&](const Piece& joined) {
    if (joined.start == kExcluded) {
      at += joined.length;
      return;
    }
    const Range range{joined.start, joined.end() + (targets != nullptr && joined.continues)};
    read(*row.corpus, range, [&](const std::byte* tokens) {
      // Prefetch the next row, unless `joined` is long. Then prefetch its own later tokens, as
      // the CPU's prefetcher stops at the edge of a page.
      const std::byte* ahead = next_row_ == nullptr ? nullptr : next_row_ + at * width;
      if (joined.length * width > (ahead ? kPage : kPage / 2)) ahead = tokens + kPage / 2;
      if (ids != nullptr) kernels.widen(tokens, joined.length, ids + at, ahead);
      if (labels != nullptr) kernels.widen(tokens, joined.length, labels + at);
      if (targets == nullptr) return;
      // If `joined` starts inside a segment, its first token is the target of the slot before it.
      while (segment->end <= row.first + at) ++segment;
      if (segment->begin < row.first + at) kernels.widen(tokens, 1, targets + at - 1);
      kernels.widen(tokens + width, range.size() - 1, targets + at);
    });
    at += joined.length;
  });
  if (const std::optional<u64> last = row.row.last_target; last && targets != nullptr) {
    read(*row.corpus, {*last, *last + 1},
         [&](const std::byte* token) { kernels.widen(token, 1, targets + at - 1); });
  }
}

template void TokenCopier::copy(const CutRow&, i32*, i64*, i64*);
template void TokenCopier::copy(const CutRow&, i64*, i64*, i64*);

void TokenCopier::copy_compact(const CutRow& row, std::byte* batch, CompactSegment* segment) {
  // The Loader has checked the sources that had a weight when it was made.
  if (const Corpus* const corpus = row.corpus;
      corpus &&
      (corpus->type() != spec_.compact || corpus->has_weights() || corpus->exclusions())) {
    throw ConfigError("cuda_expand=True can't serve ", corpus->locate(0).shard.file->path(),
                      ", whose source was paused at first. Leave cuda_expand out.");
  }
  const u64 width = spec_.compact->width;
  u64 at = row.first;
  for (const Piece& piece : row.pieces) {
    if (segment->end == at) ++segment;
    read(*row.corpus, {piece.start, piece.end() + piece.continues}, [&](const std::byte* tokens) {
      std::memcpy(batch + at * width, tokens, piece.length * width);
      const std::byte* const next = tokens + piece.length * width;
      if (piece.continues) row.corpus->kernels().widen(next, 1, &segment->last_target);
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

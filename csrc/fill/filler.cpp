#include "fill/filler.h"

#include "base/error.h"
#include "corpus/boundaries.h"

namespace tokenfeed {
namespace {

constexpr u64 kPage = 4096;

/// Sets `field[range]` to `value`, if the field was chosen.
template <class T, class Value>
void set(T* field, Range range, Value value) {
  if (field != nullptr) std::fill(field + range.begin, field + range.end, static_cast<T>(value));
}

void ignore_unweighted(i64* field, std::span<const float> weights) {
  if (field == nullptr) return;
  for (u64 i = 0; i < weights.size(); ++i) field[i] = weights[i] == 0 ? kIgnore : field[i];
}

bool has_any(const BlockLayout& layout, std::initializer_list<Field> fields) {
  return std::ranges::any_of(fields, [&](Field field) { return layout.has(field); });
}

bool depends_on_loss(const BlockLayout& layout) {
  using enum Field;
  return has_any(layout, {kTargets, kLabels, kLossWeights, kNumTargets, kNumLabels});
}

bool depends_on_segments(const BlockLayout& layout) {
  using enum Field;
  return depends_on_loss(layout) ||
         has_any(layout, {kPositionIds, kSegmentIds, kCuSeqlens, kMaxSeqlen});
}

}  // namespace

Filler::Filler(const FillSpec& spec, const std::vector<Corpus>& corpora)
    : spec_(spec),
      layout_(spec.layout),
      corpora_(corpora),
      isolated_(spec.segments != Segments::kWholeRow && depends_on_segments(layout_)),
      reads_weights_(depends_on_loss(layout_) || layout_.has(Field::kReferenceLogps) ||
                     spec.transform) {}

Counts Filler::fill(const BatchPlan& plan, std::byte* block) {
  const BatchShape& shape = layout_.shape();
  Counts counts{.rows = plan.rows.size(), .width = shape.seq_len * shape.sides};
  for (u64 side = 0; side < shape.sides; ++side) {
    fill_side(plan, side, block + side * layout_.side_bytes(), counts);
  }
  counts.used_bytes = spec_.bytes_with(segment_ends_.size() - 1);
  return counts;
}

void Filler::fill_side(const BatchPlan& plan, u64 side, std::byte* block, Counts& counts) {
  const BatchShape& shape = layout_.shape();
  Scalars& scalars = counts.sides[side];
  segment_ends_.assign(1, 0);
  for (u64 index = 0; index < shape.batch_size; ++index) {
    if (side == 0 && index == 0) prefetch(plan.rows, 0, false);
    next_row_ = side == 0 ? prefetch(plan.rows, index + 1, true) : nullptr;
    const Cut row = index < plan.rows.size() ? cut(plan.rows, index, side) : Cut{};
    if (spec_.compact) {
      gather_row(row, index, block, scalars);
    } else if (shape.wide_ids) {
      write_row<i64>(row, index, spec_.pad_ids[side], block, scalars);
    } else {
      write_row<i32>(row, index, spec_.pad_ids[side], block, scalars);
    }
    counts.tokens += row.tokens;
    if (row.row.ragged) counts.width = row.tokens;
    if (spec_.counts_global_batch() && !spec_.transform) count_losses(row, scalars);
  }
  for (u64 index = 0; index < plan.other_ranks.size(); ++index) {
    const Cut row = cut(plan.other_ranks, index, side);
    if (spec_.transform) {
      scalars.num_labels += corrupt(row);
    } else {
      count_losses(row, scalars);
    }
  }
  finish_segments(block, scalars);
}

/// A row lies anywhere, so it is loaded while the one before it is written. That is quickest when
/// spread over the copying, so a row of one run may be returned for that instead.
const std::byte* Filler::prefetch(const Rows& rows, u64 index, bool may_defer) const {
  if (index >= rows.size()) return nullptr;
  const Corpus& corpus = corpora_[static_cast<u64>(rows.row(index).source)];
  const std::span<const Piece> pieces = rows.pieces(index);
  if (may_defer && pieces.size() == 1 && pieces[0].length > 0)
    return corpus.address_of(pieces[0].start);
  for_each_run(pieces, [&](const Piece& run) {
    const std::byte* const first = run.length > 0 ? corpus.address_of(run.start) : nullptr;
    const u64 bytes = first == nullptr ? 0 : std::min(run.length * corpus.type().width, kPage / 2);
    for (u64 at = 0; at < bytes; at += 64) __builtin_prefetch(first + at, 0, 2);
  });
  return nullptr;
}

Filler::Cut Filler::cut(const Rows& rows, u64 index, u64 side) {
  Cut row{rows.row(index), rows.pieces(index)};
  if (row.pieces.empty()) return row;
  const u64 start = row.pieces[0].start;
  if (layout_.shape().sides > 1) row.pieces = row.pieces.subspan(side, row.pieces[side].length > 0);
  for (const Piece& piece : row.pieces) row.tokens += piece.length;
  if (row.tokens > layout_.shape().seq_len) throw std::logic_error("a planned row is too long");
  if (isolated_ && spec_.segments == Segments::kDocuments) cut_at_documents(row);

  const Corpus& corpus = corpus_of(row);
  if (reads_weights_ && (corpus.has_weights() || corpus.has_pairs())) {
    if (corpus.has_pairs()) corpus.find_pairs({start, start + 1}, pairs_);
    weigh(row, side);
  }
  return row;
}

void Filler::cut_at_documents(Cut& row) {
  pieces_.clear();
  for (const Piece& piece : row.pieces) {
    find_edges(corpus_of(row), {piece.start + 1, piece.end() + 1}, scratch_, edges_);
    u64 start = piece.start;
    for (const u64 edge : edges_) {
      pieces_.push_back({start, static_cast<u32>(edge - start), false});
      start = edge;
    }
    if (start < piece.end()) {
      pieces_.push_back({start, static_cast<u32>(piece.end() - start), piece.continues});
    }
  }
  row.pieces = pieces_;
}

/// Finds the weight of each slot's label and target; zero where it has none.
void Filler::weigh(Cut& row, u64 side) {
  const Corpus& corpus = corpus_of(row);
  row.weighted = true;
  token_weights_.resize(row.tokens + 1);
  target_weights_.resize(row.tokens);
  float* const own = token_weights_.data();
  float* const next = target_weights_.data();
  for (u64 i = 0, at = 0; i < row.pieces.size(); at += row.pieces[i++].length) {
    const Piece& piece = row.pieces[i];
    own[at + piece.length] = 0;
    corpus.read_weights({piece.start, piece.end() + piece.continues}, scratch_, own + at);
    if (corpus.has_pairs()) {
      const Pair& pair = pairs_.at(0);
      std::fill_n(own, std::min(pair.prompt_length, piece.length), 0.0f);
      row.logps = pair.logps[side];
    }
    std::copy_n(own + at + 1, piece.length, next + at);
    if (at > 0 && !isolated_) next[at - 1] = own[at];
    if ((at == 0 || isolated_) && !spec_.transform) own[at] = 0;
  }
  token_weights_.pop_back();
}

const Corpus& Filler::corpus_of(const Cut& row) const {
  return corpora_[static_cast<u64>(row.row.source)];
}

bool Filler::ends_without_target(const Cut& row, u64 piece) const {
  const bool is_last = piece + 1 == row.pieces.size();
  return !row.pieces[piece].continues && (is_last ? !row.row.last_target : isolated_);
}

template <class Id>
void Filler::write_row(const Cut& row, u64 index, i64 pad_id, std::byte* block, Scalars& counts) {
  const u64 first = index * layout_.shape().seq_len;
  const Range tokens{0, row.tokens};
  const Range padding{row.tokens, layout_.shape().seq_len};
  Id* const ids = layout_.at<Id>(block, Field::kInputIds, first);
  i64* const targets = layout_.at<i64>(block, Field::kTargets, first);
  i64* const labels = layout_.at<i64>(block, Field::kLabels, first);
  float* const weights = layout_.at<float>(block, Field::kLossWeights, first);
  Id* const positions = layout_.at<Id>(block, Field::kPositionIds, first);
  i32* const segment_ids = layout_.at<i32>(block, Field::kSegmentIds, first);
  bool* const mask = layout_.at<bool>(block, Field::kAttentionMask, first);

  if (!spec_.transform) {
    copy_tokens(row, ids, targets, labels);
  } else if (row.tokens > 0) {
    counts.num_labels += corrupt(row);
    const auto narrow = [](i64 id) { return static_cast<Id>(id); };
    if (ids != nullptr) std::ranges::transform(corrupted_ids_, ids, narrow);
    if (labels != nullptr) std::ranges::copy(corrupted_labels_, labels);
  }
  set(ids, padding, pad_id);
  set(targets, padding, kIgnore);
  set(labels, padding, kIgnore);
  set(weights, tokens, 1);
  set(weights, padding, 0);
  set(mask, tokens, true);
  set(mask, padding, false);
  set(layout_.at<i32>(block, Field::kSourceIds, index), {0, 1}, row.row.source);
  set(layout_.at<float>(block, Field::kReferenceLogps, index), {0, 1}, row.logps);
  if (row.weighted) {
    ignore_unweighted(labels, token_weights_);
    ignore_unweighted(targets, target_weights_);
    if (weights != nullptr) std::ranges::copy(target_weights_, weights);
  }

  Range segment;
  i32 number = 0;
  const auto end_segment = [&](u64 end) {
    segment = {segment.end, end};
    if (positions != nullptr) count_from_zero(positions + segment.begin, segment.size());
    set(segment_ids, segment, number++);
    if (!spec_.transform) set(labels, {segment.begin, segment.begin + 1}, kIgnore);
    segment_ends_.push_back(static_cast<i32>(first + end));
    counts.max_seqlen = std::max(counts.max_seqlen, segment.size());
  };
  for (u64 piece = 0, end = 0; piece < row.pieces.size(); ++piece) {
    end += row.pieces[piece].length;
    if (isolated_ || end == row.tokens) end_segment(end);
    if (ends_without_target(row, piece)) {
      set(targets, {end - 1, end}, kIgnore);
      set(weights, {end - 1, end}, 0);
    }
  }
  if (padding.size() > 0) end_segment(padding.end);
  if (spec_.end_of_document)
    spec_.end_of_document->apply<Id>({ids, row.tokens}, positions, weights);
}

/// Leaves it to the caller to mark the places that have no target or label.
template <class Id>
void Filler::copy_tokens(const Cut& row, Id* ids, i64* targets, i64* labels) {
  if (ids == nullptr && targets == nullptr && labels == nullptr) return;
  u64 at = 0;
  for_each_run(row.pieces, [&](const Piece& run) {
    const Corpus& corpus = corpus_of(row);
    const Kernels& kernels = corpus.kernels();
    const Range range{run.start, run.end() + (targets != nullptr && run.continues)};
    corpus.visit(range, scratch_, [&](const std::byte* tokens) {
      check_ids(corpus, range, tokens);
      // The CPU's own prefetcher stops at the edge of every page.
      const u64 width = corpus.type().width;
      const std::byte* ahead = next_row_ == nullptr ? nullptr : next_row_ + at * width;
      if (run.length * width > (ahead ? kPage : kPage / 2)) ahead = tokens + kPage / 2;
      if (ids != nullptr) kernels.widen(tokens, run.length, ids + at, ahead);
      if (labels != nullptr) kernels.widen(tokens, run.length, labels + at);
      if (targets == nullptr) return;
      if (at > 0 && !isolated_) kernels.widen(tokens, 1, targets + at - 1);
      kernels.widen(tokens + width, range.size() - 1, targets + at);
    });
    at += run.length;
  });
  if (targets != nullptr && row.row.last_target) {
    const Corpus& corpus = corpus_of(row);
    const Range range{*row.row.last_target, *row.row.last_target + 1};
    corpus.visit(range, scratch_, [&](const std::byte* token) {
      check_ids(corpus, range, token);
      corpus.kernels().widen(token, 1, targets + at - 1);
    });
  }
}

/// Refuses ids outside the vocabulary, and ids that the batch's dtype would wrap.
void Filler::check_ids(const Corpus& corpus, Range range, const std::byte* tokens) const {
  const TokenType type = corpus.type();
  const TokenType out{layout_.shape().wide_ids && !spec_.compact ? 8u : 4u, true};
  const std::optional<u64> vocab_size = corpus.vocabulary().size;
  if (!vocab_size && type.max_id() <= out.max_id()) return;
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

u64 Filler::corrupt(const Cut& row) {
  corrupted_ids_.resize(row.tokens);
  corrupted_labels_.resize(row.tokens);
  copy_tokens(row, corrupted_ids_.data(), nullptr, nullptr);
  return spec_.transform->apply(row.row, corrupted_ids_,
                                row.weighted ? token_weights_.data() : nullptr,
                                corrupted_labels_.data());
}

void Filler::count_losses(const Cut& row, Scalars& counts) const {
  if (row.weighted) {
    counts.num_labels += row.tokens - static_cast<u64>(std::ranges::count(token_weights_, 0.0f));
    counts.num_targets += row.tokens - static_cast<u64>(std::ranges::count(target_weights_, 0.0f));
    return;
  }
  counts.num_labels += row.tokens - (isolated_ ? row.pieces.size() : !row.pieces.empty());
  counts.num_targets += row.tokens;
  for (u64 i = 0; i < row.pieces.size(); ++i) counts.num_targets -= ends_without_target(row, i);
}

void Filler::finish_segments(std::byte* block, Scalars& counts) const {
  const BatchShape& shape = layout_.shape();
  counts.segments = segment_ends_.size() - 1;
  i32* const ends = spec_.compact ? nullptr : layout_.at<i32>(block, Field::kCuSeqlens, 0);
  if (shape.max_segments) {
    if (layout_.has(Field::kCuSeqlens) && counts.segments > *shape.max_segments) {
      throw ConfigError("max_segments is ", *shape.max_segments, ", but this batch has ",
                        counts.segments, " segments, padding included. Raise max_segments; it ",
                        "does not change the order, so a checkpoint still resumes.");
    }
    set(ends, {counts.segments, *shape.max_segments + 1}, segment_ends_.back());
    counts.segments = *shape.max_segments;
    counts.max_seqlen = shape.seq_len;
  }
  if (ends != nullptr) std::ranges::copy(segment_ends_, ends);
}

}  // namespace tokenfeed

#include "corpus/corpus.h"

#include "base/error.h"
#include "base/job.h"

namespace tokenfeed {
namespace {

/// The first shard that has tokens. Throws if another differs from it in type or contents. Empty
/// shards are not compared, as their header may not tell the tokens' width.
const Shard& typical_shard(const std::vector<Shard>& shards) {
  const Shard* first = nullptr;
  for (const Shard& shard : shards) {
    if (shard.layout.num_tokens == 0) continue;
    if (first == nullptr) first = &shard;
    if (shard.layout.type != first->layout.type) {
      throw ShardError(shard.file->path(), "it holds ", shard.layout.type.name(), " tokens, but ",
                       first->file->path(), " holds ", first->layout.type.name(), ". A corpus ",
                       "has one dtype: check that both files are whole and belong together, or ",
                       "open them as two corpora.");
    }
    if (shard.contents() != first->contents()) {
      throw ShardError(shard.file->path(), "it holds ", shard.contents(), ", but ",
                       first->file->path(), " holds ", first->contents(),
                       ". Open them as two corpora.");
    }
  }
  return first != nullptr ? *first : shards.front();
}

void require_storable(std::string_view name, std::optional<u64> id, TokenType type) {
  if (id && *id > type.max_id()) {
    throw ConfigError(name, " is ", std::to_string(*id), ", but the shards hold ", type.name(),
                      " tokens, which end at ", std::to_string(type.max_id()),
                      ". Use the id of the tokenizer that made them.");
  }
}

}  // namespace

Corpus::Corpus(const std::vector<ShardSource>& sources, const ShardOptions& options) {
  const Vocabulary& vocabulary = options.vocabulary;
  if (sources.empty()) throw ConfigError("paths is empty. Name at least one shard.");
  auto files = std::make_shared<Files>();
  files->shards = open_shards(sources, options);
  std::vector<u64> ends;
  for (const Shard& shard : files->shards) {
    const Layout& layout = shard.layout;
    range_.end += layout.num_tokens;
    ends.push_back(range_.end);
    if (layout.num_tokens > 0) {
      files->all_stored &= shard.kind().layout.boundaries != nullptr;
      files->any_stored |= shard.kind().layout.boundaries != nullptr;
      files->local &= shard.file->is_local();
      files->may_stall |= shard.may_stall;
      files->distant |= shard.is_distant;
      files->remote |= shard.file->is_remote();
      files->any_weights |= shard.kind().weights != nullptr;
    }
  }
  files->ends = Ends(std::move(ends));
  const Shard& typical = typical_shard(files->shards);
  files->type = typical.layout.type;
  files->pairs = typical.pairs != nullptr;
  files->logps = files->pairs && typical.pairs->has_logps();
  if (size() > 0) {
    require_storable("eos_id", vocabulary.eos_id, files->type);
    require_storable("bos_id", vocabulary.bos_id, files->type);
  }
  files->kernels = simd_path().kernels(files->type);
  files->vocabulary = vocabulary;
  files_ = std::move(files);
}

Corpus Corpus::slice(Range tokens) const {
  const Range only[]{tokens};
  if (selection_ != nullptr) return select(only);
  Corpus part = *this;
  part.range_ = {range_.begin + tokens.begin, range_.begin + tokens.end};
  part.exclusions_ = exclusions_in(only);
  return part;
}

Corpus Corpus::select(std::span<const Range> extracts, std::span<const bool> are_single) const {
  Corpus chosen = *this;
  chosen.selection_ = std::make_shared<Selection>(extracts.size(), [&](const auto& add) {
    for (u64 i = 0; i < extracts.size(); ++i) {
      const Range tokens = extracts[i];
      const bool is_one_document = i < are_single.size() && are_single[i];
      if (tokens.begin > tokens.end || tokens.end > size()) {
        throw ConfigError("the selection lies beyond its corpus. Select the documents again.");
      }
      for_each_in_base(tokens, [&](Range part) { add({part, is_one_document}); });
    }
  });
  chosen.exclusions_ = exclusions_in(extracts);
  return chosen;
}

std::shared_ptr<const Exclusions> Corpus::exclusions_in(std::span<const Range> parts) const {
  if (exclusions_ == nullptr) return nullptr;
  std::vector<Range> ranges;
  u64 position = 0;
  for (const Range& part : parts) {
    const u64 shift = position - part.begin;
    for (Range left = part; left.size() > 0;) {
      const Range excluded = first_excluded(left);
      if (excluded.size() > 0) ranges.push_back({excluded.begin + shift, excluded.end + shift});
      left.begin = excluded.end;
    }
    position += part.size();
  }
  return std::make_shared<Exclusions>(std::move(ranges));
}

Corpus Corpus::base() const {
  Corpus plain = *this;
  plain.selection_ = nullptr;
  plain.exclusions_ = nullptr;
  return plain;
}

Corpus Corpus::whole() const {
  Corpus all = base();
  all.range_ = {0, files_->ends.last()};
  return all;
}

Corpus Corpus::without(std::vector<Range> tokens) const {
  if (exclusions_ != nullptr) std::ranges::copy(exclusions_->ranges(), std::back_inserter(tokens));
  Corpus rest = *this;
  rest.exclusions_ = std::make_shared<Exclusions>(std::move(tokens));
  return rest;
}

u64 Corpus::count_excluded(Range tokens) const {
  u64 count = 0;
  while (tokens.size() > 0) {
    const Range excluded = first_excluded(tokens);
    count += excluded.size();
    tokens.begin = excluded.end;
  }
  return count;
}

void Corpus::read_each(u64 count, const std::function<void(u64)>& read) const {
  if (is_distant()) return in_parallel(count, [&](u64 i) { verified([&] { read(i); }); });
  for (u64 i = 0; i < count; ++i) read(i);
}

Extent Corpus::locate_in_base(Range tokens) const {
  const u64 at = range_.begin + tokens.begin, i = files_->ends.first_above(at);
  const u64 first = at - files_->ends.before(i), left = files_->ends[i] - at;
  return {files_->shards[i], {first, first + std::min(left, tokens.size())}, tokens.begin};
}

Extent Corpus::locate(u64 position, Look look) const {
  if (position >= size()) throw std::logic_error("a position lies beyond the corpus");
  const Range ahead = in_base(position);
  if (copies_.empty() || look == Look::kAsListed) {
    const Extent found = locate_in_base(ahead);
    return {look == Look::kOpened ? found.shard.opened() : found.shard, found.tokens, position};
  }
  const u64 at = range_.begin + ahead.begin;
  const auto copy = std::ranges::upper_bound(copies_, at, {}, &Copy::end);
  if (copy == copies_.end() || copy->end - at > copy->tokens.size()) {
    throw std::logic_error("an excerpt lacks a token");
  }
  if (copy->rest != nullptr && copy->rest->error) std::rethrow_exception(copy->rest->error);
  const u64 left = copy->end - at, first = copy->tokens.end - left;
  return {*copy->shard, {first, first + std::min(left, ahead.size())}, position, &*copy};
}

void Corpus::read(Range tokens, std::byte* out) const {
  for_each_extent(tokens, [&](const Extent& extent) {
    extent.read(out + (extent.position - tokens.begin) * type().width);
  });
}

bool Corpus::has_id_at(u64 position, std::optional<u64> id) const {
  if (!id) return false;
  u64 found = 0;  // Tokens are little-endian.
  read({position, position + 1}, reinterpret_cast<std::byte*>(&found));
  return found == *id;
}

void Corpus::read_weights(Range tokens, Scratch& scratch, float* out) const {
  for_each_extent(tokens, [&](const Extent& extent) {
    extent.read_weights(scratch, out + (extent.position - tokens.begin));
  });
}

void Corpus::find_pairs(Range tokens, std::vector<Pair>& pairs) const {
  pairs.clear();
  for_each_extent(tokens, [&](const Extent& extent) { extent.find_pairs(pairs); });
}

}  // namespace tokenfeed

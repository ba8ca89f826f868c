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

/// As `std::upper_bound`. Shards are mostly of one size, so it first tries where that would put
/// `at`.
auto first_above(const std::vector<u64>& ends, u64 at) {
  if (ends.size() > 8 && at < ends.back()) {
    const double share = static_cast<double>(at) / static_cast<double>(ends.back());
    const auto guess =
        ends.begin() + static_cast<i64>(share * static_cast<double>(ends.size() - 1));
    if (guess == ends.begin() || guess[-1] <= at) {
      if (at < guess[0]) return guess;
      if (at < guess[1]) return guess + 1;
    }
  }
  return std::ranges::upper_bound(ends, at);
}

}  // namespace

Corpus::Corpus(const std::vector<ShardSource>& sources, const ShardOptions& options) {
  const Vocabulary& vocabulary = options.vocabulary;
  if (sources.empty()) throw ConfigError("paths is empty. Name at least one shard.");
  auto files = std::make_shared<Files>();
  files->shards = open_shards(sources, options);
  for (const Shard& shard : files->shards) {
    const Layout& layout = shard.layout;
    range_.end += layout.num_tokens;
    files->ends.push_back(range_.end);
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
  Corpus part = *this;
  part.range_ = {range_.begin + tokens.begin, range_.begin + tokens.end};
  return part;
}

Corpus Corpus::whole() const {
  Corpus all = *this;
  all.range_ = {0, files_->ends.back()};
  return all;
}

Corpus Corpus::without(std::vector<Range> tokens) const {
  for (Range& each : tokens) each = {range_.begin + each.begin, range_.begin + each.end};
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

Corpus Corpus::with_copies(std::vector<Shard> copies, std::vector<u64> ends) const {
  for (u64& end : ends) end += range_.begin;
  Corpus twin = *this;
  twin.files_ = std::make_shared<Files>(
      Files{static_cast<const Traits&>(*files_), std::move(copies), std::move(ends), files_});
  return twin;
}

void Corpus::read_each(u64 count, const std::function<void(u64)>& read) const {
  if (is_distant()) return in_parallel(count, [&](u64 i) { verified([&] { read(i); }); });
  for (u64 i = 0; i < count; ++i) read(i);
}

Extent Corpus::locate(u64 position, Look look) const {
  if (position >= size()) throw std::logic_error("a position lies beyond the corpus");
  const u64 at = range_.begin + position;
  for (const Files* files = files_.get();; files = files->original.get()) {
    const auto end = first_above(files->ends, at);
    if (end == files->ends.end()) continue;
    const Shard& shard = files->shards[static_cast<u64>(end - files->ends.begin())];
    const Range readable = shard.readable;
    if (*end - at > readable.size()) continue;
    return {look == Look::kOpened ? shard.opened() : shard,
            {readable.end - (*end - at), readable.end},
            position};
  }
}

void Corpus::read(Range tokens, std::byte* out) const {
  for_each_extent(tokens, [&](const Extent& extent) {
    extent.shard.file->read(extent.shard.bytes_of(extent.tokens),
                            out + (extent.position - tokens.begin) * type().width);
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
    float* const weights = out + (extent.position - tokens.begin);
    if (extent.shard.weights != nullptr) {
      extent.shard.weights->read(extent.tokens, scratch, weights);
    } else {
      std::fill_n(weights, extent.tokens.size(), 1.0f);
    }
  });
}

void Corpus::find_pairs(Range tokens, std::vector<Pair>& pairs) const {
  pairs.clear();
  for_each_extent(tokens, [&](const Extent& extent) {
    extent.shard.pairs->find(extent.tokens, extent.base(), pairs);
  });
}

void Corpus::will_need(Range tokens) const {
  for_each_extent<Look::kAsListed>(tokens, [](const Extent& extent) {
    extent.shard.file->will_need(extent.shard.bytes_of(extent.tokens));
    if (extent.shard.weights != nullptr) extent.shard.weights->will_need(extent.tokens);
  });
}

}  // namespace tokenfeed

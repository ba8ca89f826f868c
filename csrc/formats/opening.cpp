#include <algorithm>
#include <filesystem>
#include <map>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/job.h"
#include "formats/shard.h"

namespace tokenfeed {
namespace {

constexpr u64 kManyLocalShards = 256;
constexpr u64 kOpeners = 4;

/// Text that is the same for shards which, by their names and companions, are alike.
std::string kind_of(const ShardSource& source) {
  std::string kind = message(std::filesystem::path(source.tokens.path).extension().string(), " ",
                             source.parser.value_or(""), " ",
                             source.type ? source.type->name() : "", " ", source.foreign);
  for (const auto* part : {&source.ends, &source.mask, &source.weights, &source.pairs}) {
    kind += part->has_value() ? '+' : '-';
  }
  return kind;
}

/// The shard as its size and `model` suggest, or nothing if they are not enough to go by.
std::optional<Shard> assume(const ShardSource& source, const ShardOptions& options,
                            const Shard& model) {
  using Unopened = Shard::Unopened;
  const TokenType type = model.layout.type;
  const u64 size = source.tokens.remote->size;
  const u64 start = source.tokens.offset > 0 ? source.tokens.offset : model.layout.data_offset;
  const bool may_be_filled_up = model.format == "litpkds" && source.ends_series;
  if (size <= start || (size - start) % type.width != 0 || may_be_filled_up) return std::nullopt;
  return Shard{.file = File::open(source.tokens, options.io),
               .format = model.format,
               .layout = {type, start, (size - start) / type.width},
               .may_stall = true,
               .is_distant = true,
               .unopened = std::unique_ptr<Unopened>(new Unopened{source, options, model})};
}

}  // namespace

// It takes no lock, so that a forked child can go on. Two threads may thus both open the shard.
const Shard& Shard::Unopened::open(const Layout& assumed) const {
  if (const Shard* const known = opened) return *known;
  auto shard = std::make_unique<const Shard>(open_shard(source, options, false));
  const Layout& found = shard->layout;
  if (found.type != assumed.type || found.data_offset != assumed.data_offset ||
      found.num_tokens != assumed.num_tokens || shard->contents() != model.contents()) {
    throw ShardError(
        source.tokens.path, "it holds ", shard->contents(), " in ", found.num_tokens, " ",
        found.type.name(), " tokens from byte ", found.data_offset, ", but was taken to be like ",
        model.file->path(), ", as many shards behind URLs are not read at open. Check that the ",
        "two belong together; if so, open each kind as a corpus of its own, and blend them.");
  }
  const Shard* none = nullptr;
  if (opened.compare_exchange_strong(none, shard.get())) return *shard.release();
  return *opened;
}

std::vector<Shard> open_shards(const std::vector<ShardSource>& sources,
                               const ShardOptions& options) {
  // This evidence is never verified: a changed file is noticed later, when its tokens are read.
  Evidence unneeded;
  const Witness witness(unneeded);
  std::vector<Shard> shards(sources.size());
  const auto open = [&](u64 i) {
    shards[i] = open_shard(sources[i], options, i == 0 && !options.parser);
  };
  const auto is_remote = [](const ShardSource& source) { return source.tokens.remote != nullptr; };
  const bool are_few = static_cast<u64>(std::ranges::count_if(sources, is_remote)) <= kFewShards;
  if (sources.size() >= kManyLocalShards && std::ranges::none_of(sources, is_remote)) {
    try {
      in_parallel(kOpeners, [&](u64 opener) {
        for (u64 i = opener; i < sources.size(); i += kOpeners) {
          check_interrupt();
          open(i);
        }
      });
      return shards;
    } catch (const ShardError&) {
      // The loop below meets the faults in order, so that the same one is reported every time.
    }
  }
  std::map<std::string, const Shard*> models;
  std::vector<u64> together;
  for (u64 i = 0; i < sources.size(); ++i) {
    check_interrupt();
    if (!is_remote(sources[i])) {
      open(i);
    } else if (are_few) {
      together.push_back(i);
    } else if (const Shard*& model = models[kind_of(sources[i])]; model == nullptr) {
      open(i);
      if (shards[i].layout.num_tokens > 0) model = &shards[i];
    } else if (std::optional<Shard> assumed = assume(sources[i], options, *model)) {
      shards[i] = std::move(*assumed);
    } else {
      together.push_back(i);
    }
  }
  in_parallel(together.size(), [&](u64 i) { open(together[i]); });
  return shards;
}

}  // namespace tokenfeed

// libFuzzer's entry for the core's parsers. An input is a byte that says what the rest is: a shard
// of some format, or an index, mask or list of pairs for a shard of 64 tokens.

#include "base/error.h"
#include "compat/megatron_order.h"
#include "corpus/documents.h"
#include "fill/builder.h"
#include "stream/dataset.h"

using namespace tokenfeed;

namespace {

Bytes in_memory(std::string_view content) {
  const auto memory = std::make_shared<Memory>(content.size());
  std::ranges::copy(content, reinterpret_cast<char*>(memory->data()));
  return {"input", 0, memory};
}

ShardSource source_of(u8 kind, std::string_view content) {
  ShardSource source{in_memory(kind < 2 ? content : std::string(128, '\2'))};
  if (kind == 1) source.parser = "litdata";
  if (kind == 2) source.parser = "megatron";
  if (kind == 2) source.index = in_memory(content);
  if (kind == 3 || kind == 6)
    source.ends = in_memory(kind == 3 ? content : std::string_view("@\0\0\0\0\0\0\0", 8));
  if (kind == 4) source.mask = in_memory(content);
  if (kind == 5) source.weights = in_memory(content);
  if (kind == 6) source.pairs = in_memory(content);
  if (kind == 7) source.delimiters = in_memory(content);
  if (kind == 8) {  // The whole index, as for a shard behind a URL.
    source.delimiters = in_memory(content);
    source.delimiters->offset = 64;
    source.is_index_unchecked = true;
  }
  source.indexed_tokens = 64;
  return source;
}

/// If nothing throws, the rows must hold every token.
void read_all(const Corpus& corpus, Packing packing) {
  fingerprint(corpus, corpus.all_boundaries_stored());
  const Order order{.seq_len = 7,
                    .packing = packing,
                    .overflow = corpus.has_pairs()            ? Overflow::kTruncate
                                : packing == Packing::kGreedy ? Overflow::kCrop
                                                              : Overflow::kSplit,
                    .shuffle = true,
                    .geometry = {16, 48, 1}};
  const auto dataset =
      std::make_shared<Dataset>(std::vector<Source>{{"a", corpus, 1}}, order, false);
  const u64 sides = corpus.has_pairs() && packing == Packing::kSingle ? 2 : 1;
  std::vector<std::string> fields = field_names();
  if (sides == 1) std::erase(fields, "side_logps");
  FillSpec spec{BufferLayout(fields, {4, 7, true, {}, sides}), std::vector<i64>(sides),
                Segmentation::kPieces};
  spec.documents = {std::make_shared<Ends>(DocumentTable(corpus).ends())};
  const std::vector<Corpus> corpora{corpus};
  BatchBuilder builder(spec, corpora);
  Batcher batcher(dataset->rows_from({0, {{}}}), {4}, false);
  std::vector<std::byte> buffer(spec.buffer_bytes());
  const Tally tally = dataset->audit(0);
  u64 tokens = tally.truncated_tokens + tally.dropped_tokens;
  while (const auto plan = batcher.next()) tokens += builder.fill(*plan, buffer.data()).tokens;
  if (tokens != corpus.size()) throw std::logic_error("tokens were lost or repeated");
  std::vector<u32> lengths(sequences_of(corpus).size());
  sequences_of(corpus).read_lengths(lengths.data());
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const u8* data, std::size_t size) {
  if (size == 0) return 0;
  // Each of the two runs keeps to its own kinds.
  static const bool indexes = std::getenv("FUZZ_INDEXES") != nullptr;
  const auto kind = static_cast<u8>(indexes ? 2 + data[0] % 7 : data[0] % 2);
  ShardOptions options{
      .parser = {},
      .type = {},
      .vocabulary = {.eos_id = 2, .bos_id = {}, .size = {}, .first_id = 2, .last_id = 2}};
  if (data[0] >= 128 || kind == 1 || kind > 2) options.type = TokenType{};
  try {
    const Corpus corpus({source_of(kind, {reinterpret_cast<const char*>(data) + 1, size - 1})},
                        options);
    for (const Packing packing : {Packing::kSingle, Packing::kGreedy}) read_all(corpus, packing);
  } catch (const ShardError&) {
  } catch (const ConfigError&) {
  }
  return 0;
}

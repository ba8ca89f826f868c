// Runs the core hard, for the sanitizers: random settings, several threads, early stops, and files
// that shrink meanwhile. Batches made ahead must be those made on one thread.

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <functional>
#include <iostream>
#include <random>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/thread.h"
#include "compat/esm_padded.h"
#include "compat/megatron_rows.h"
#include "corpus/documents.h"
#include "file_fetcher.h"
#include "prefetch/prefetcher.h"
#include "stream/dataset.h"

using namespace tokenfeed;

namespace {

std::mt19937_64 chance;
u64 up_to(u64 most) { return chance() % (most + 1); }

template <class T>
void append(std::ofstream& file, const std::vector<T>& values) {
  file.write(reinterpret_cast<const char*>(values.data()), std::ssize(values) * i64{sizeof(T)});
}

/// A Megatron pair whose documents end with id 2, and a mask beside it.
void write_shard(const std::string& prefix) {
  std::vector<u16> tokens;
  std::vector<u32> lengths;
  std::vector<u64> offsets, documents{0};
  for (u64 left = 2 + up_to(300); left > 0; --left) {
    offsets.push_back(2 * tokens.size());
    lengths.push_back(static_cast<u32>(1 + up_to(up_to(9) == 0 ? 400 : 30)));
    while (tokens.size() < offsets.back() / 2 + lengths.back() - 1) {
      tokens.push_back(static_cast<u16>(3 + up_to(60000)));
    }
    tokens.push_back(2);
    documents.push_back(lengths.size());
  }
  std::ofstream data(prefix + ".bin"), index(prefix + ".idx"), mask(prefix + ".loss");
  append(data, tokens);
  index.write("MMIDIDX\0\0\1\0\0\0\0\0\0\0\x08", 18);
  append(index, std::vector<u64>{lengths.size(), documents.size()});
  append(index, lengths);
  append(index, offsets);
  append(index, documents);
  for (const u16 id : tokens) mask.put(id % 3 > 0);
}

using Maker = std::function<std::shared_ptr<RowSource>()>;

Maker megatron_maker(const Corpus& corpus, u64 seq_len) {
  std::vector<u32> lengths(sequences_of(corpus).size());
  sequences_of(corpus).read_lengths(lengths.data());
  const u64 epochs = 1 + up_to(3) + seq_len / corpus.size();
  const MegatronShape shape{
      {0, lengths.size()}, seq_len, epochs, (epochs * corpus.size() - 1) / seq_len, {}};
  const auto order = std::make_shared<const MegatronOrder>(
      corpus, shape, Bytes{"order", 0, build_megatron_order(shape, lengths, 7)});
  return [=] { return megatron_rows({{order, order}, {0.3, 0.7}, 99, false}, 5, true); };
}

Corpus some_documents_of(const Corpus& corpus) {
  const DocumentTable table(corpus);
  std::vector<Range> extracts(1 + up_to(30));
  bool are_single[31];
  for (u64 i = 0; i < extracts.size(); ++i) {
    const u64 first = up_to(table.size() - 1);
    const u64 end = std::min(first + 1 + up_to(4), table.size());
    const std::vector<u64> edges = table.starts({end, first});
    extracts[i] = {edges[1], edges[0]};
    are_single[i] = end == first + 1;
  }
  return corpus.select(extracts, {are_single, extracts.size()});
}

Maker dataset_maker(const Corpus& corpus, const Order& order) {
  std::vector<Source> sources{{"a", corpus, kWeightScale / 4 * 3}};
  const bool endless = up_to(1);
  if (endless)
    sources.push_back({"b", corpus.slice({corpus.size() / 2, corpus.size()}), kWeightScale / 4});
  const auto dataset = std::make_shared<Dataset>(sources, order, endless);
  const Place top{0, std::vector<Cursor>(sources.size())};
  const Place later = dataset->advance(top, up_to(400));
  const u64 rows = up_to(later.rows);
  Place start;
  run_aside([&] { start = dataset->between(top, later, rows); });
  const Place expected = dataset->advance(top, rows);
  if (std::memcmp(start.cursors.data(), expected.cursors.data(), sources.size() * sizeof(Cursor))) {
    throw std::logic_error("going back gives another place than going forward");
  }
  return [=] { return dataset->rows_from(start); };
}

/// Returns the number of batches compared.
u64 run_case(const std::string& folder) {
  const u64 kind = up_to(7);  // 0 is Megatron's order, 1 the ESM speedrun's, and the rest are ours.
  const bool weighted = kind > 1 && up_to(3) == 0;
  std::vector<ShardSource> shards;
  const bool is_remote = kind > 1 && up_to(3) == 0;
  const u64 most_shards = is_remote && up_to(3) == 0 ? 24 : 3;
  for (u64 left = kind == 0 ? 1 : 1 + up_to(most_shards - 1); left > 0; --left) {
    const std::string prefix = folder + "/" + std::to_string(left);
    write_shard(prefix);
    shards.push_back({{prefix + ".bin"}, kind == 0 || up_to(1) ? "megatron" : "raw"});
    shards.back().index = Bytes{prefix + ".idx"};
    if (weighted) shards.back().mask = Bytes{prefix + ".loss"};
    if (!is_remote) continue;
    make_remote(shards.back().tokens);
    make_remote(*shards.back().index);
    if (weighted) make_remote(*shards.back().mask);
  }
  const Corpus whole(
      shards, {{}, TokenType{}, {2, {}, 65000, 2, 2}, up_to(1) ? IoMode::kMmap : IoMode::kPread});
  const Corpus corpus = kind > 1 && up_to(2) == 0 ? some_documents_of(whole) : whole;
  const u64 lanes = up_to(1) ? 0 : 1 + up_to(20);
  const Packing of_blocks = up_to(1) ? Packing::kDense : Packing::kConcat;
  const u32 slices = kind > 3 ? 1 + static_cast<u32>(up_to(2)) : 1;
  Order order{(1 + up_to(100 / slices)) * (kind > 3 ? 2 * slices : 1),
              lanes > 0 ? of_blocks : static_cast<Packing>(up_to(3)),
              static_cast<Overflow>(up_to(1)),
              up_to(1) == 0,
              chance(),
              lanes,
              {1 + up_to(200), 1 + up_to(3000), 1, 1 + up_to(500), 1 + up_to(4), 1 + up_to(4)}};
  if (kind > 2 && order.has_windows() && up_to(3) == 0) order.overflow = Overflow::kCrop;
  order.random_offset = order.packing == Packing::kConcat && up_to(1);
  const bool trims = kind > 2 && order.packing == Packing::kSingle && slices == 1 && up_to(1);
  const bool is_padded = kind > 3 && order.has_windows() && up_to(1);
  if (is_padded) order.pad_segments_to = 2 * slices;
  const Slice slice{static_cast<u32>(up_to(slices - 1)), slices,
                    static_cast<SliceLayout>(kind > 3 ? up_to(1 + is_padded) : 0)};
  Slicing slicing{kind == 1 ? 1 : 1 + up_to(4), up_to(1), 2, false, up_to(200)};
  if (kind > 1 && up_to(2) == 0) slicing.balance = {3, up_to(2), order, up_to(3), trims};
  const Maker rows =
      kind == 0   ? megatron_maker(corpus, order.seq_len)
      : kind == 1 ? Maker([&] {
          return std::make_shared<EsmPaddedRows>(corpus, EsmShape{order.seq_len, 2, false}, 2);
        })
                  : dataset_maker(corpus, order);

  const bool is_compact = kind == 2 && !weighted;
  std::vector<std::string> fields = field_names();
  if (is_compact) std::erase(fields, "document_numbers");
  FillSpec spec{
      BufferLayout(
          fields,
          {slicing.batch_size, order.seq_len, up_to(1) == 0, {}, 1, order.pad_segments_to, slice}),
      {0},
      static_cast<Segmentation>(is_padded  ? 1
                                : kind > 1 ? up_to(2)
                                           : 0)};
  if (kind == 0) spec.end_of_document = {2, true, true};
  if (is_compact) spec.compact = corpus.type();
  if (trims) spec.trim = 1 + up_to(8);
  if (kind == 3 || kind == 4)
    spec.transform.emplace(MaskedLM::Settings{1, {3, 9}, {2}, 0.3, 0.8, 0.1}, 0,
                           std::vector<std::string>{"a", "b"});
  spec.counts_from_ids = spec.transform || order.overflow == Overflow::kCrop;

  // Buffers start out as zeros, so that the bytes between fields are equal too.
  std::deque<std::vector<std::byte>> expected, lent;
  Batcher batcher(rows(), slicing, true);
  batcher.source().expect_boundaries();
  const std::vector<Corpus> corpora = rows()->corpora();
  for (const Corpus& each : corpora) {
    spec.documents.push_back(std::make_shared<Ends>(DocumentTable(each).ends()));
  }
  BatchBuilder builder(spec, corpora);
  while (const std::optional<BatchPlan> plan = batcher.next()) {
    std::byte* const buffer = expected.emplace_back(spec.buffer_bytes()).data();
    const Counts counts = builder.fill(*plan, buffer);
    if (!spec.compact) continue;
    std::vector<unsigned char> fields_buffer(spec.layout.bytes());
    const Expander expander{spec.expansion(), reinterpret_cast<unsigned char*>(buffer),
                            fields_buffer.data(), counts.sides[0].segments};
    for (u64 i = 0; i < expander.size(); ++i) expander(i);
  }

  const PrefetchOptions options{1 + up_to(3), 1 + up_to(8), up_to(1) == 0, up_to(1) << up_to(20)};
  // An earlier run leaves its blocks on the shelf, some of them still on their way.
  if (up_to(2) == 0) Prefetcher(rows(), slicing, spec, {}).wait_for(kPollInterval);
  Prefetcher prefetcher(rows(), slicing, spec, options);
  const bool shrinks = up_to(7) == 0;
  const bool stops = up_to(7) == 0;
  const std::jthread saboteur([&, pause = up_to(2000)] {
    if (shrinks || stops) usleep(static_cast<unsigned>(pause));
    if (shrinks) std::filesystem::resize_file(shards[0].tokens.path, 1);
    while (stops && !prefetcher.stop()) usleep(1000);
  });
  for (u64 taken = 0;; ++taken) {
    while (options.lent && lent.size() < taken + options.depth) {
      prefetcher.lend(lent.emplace_back(spec.buffer_bytes()).data());
    }
    while (!prefetcher.wait_for(kPollInterval)) continue;
    std::optional<Batch> batch;
    try {
      batch = prefetcher.take();
    } catch (const ShardError&) {
      if (!shrinks) throw;
      return taken;
    }
    if (!batch && (stops || taken == expected.size())) return taken;
    // The pool's buffers don't start as zeros, so of those only the first row's ids are compared.
    const u64 ids_bytes = spec.compact ? 0 : trims ? 4 : 4 * order.seq_len / slices;
    const u64 compared = options.lent ? spec.buffer_bytes() : ids_bytes;
    if (!batch || std::memcmp(batch->buffer.get(), expected.at(taken).data(), compared) != 0) {
      throw std::logic_error("a batch made ahead is missing or different");
    }
  }
}

}  // namespace

int main(int count, char** arguments) {
  if (count > 1 && arguments[1] == std::string("fetch")) fetch_from_files();
  const auto end =
      std::chrono::steady_clock::now() + std::chrono::seconds(count > 1 ? atoi(arguments[1]) : 5);
  std::string folder = std::filesystem::temp_directory_path() / "tokenfeed-stress-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) return 1;
  u64 cases = 0, batches = 0;
  for (; std::chrono::steady_clock::now() < end; ++cases) {
    chance.seed(cases);
    batches += run_case(folder);
  }
  std::filesystem::remove_all(folder);
  std::cout << message(cases, " cases and ", batches, " batches, with no report\n");
  return batches == 0;
}

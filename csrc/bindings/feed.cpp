#include "base/error.h"
#include "base/fork.h"
#include "base/interrupt.h"
#include "bindings/bindings.h"
#include "bindings/expander.h"
#include "prefetch/prefetcher.h"

namespace tokenfeed {
namespace {

/// A prefetcher, with the Python objects that own the memory lent to it.
class Feed {
 public:
  Feed(std::shared_ptr<RowSource> source, const Slicing& slicing, const FillSpec& spec,
       u64 num_threads, u64 depth, bool lent)
      : block_bytes_(spec.block_bytes()),
        sides_(spec.layout.shape().sides),
        prefetcher_(std::make_unique<Prefetcher>(std::move(source), slicing, spec,
                                                 PrefetchOptions{num_threads, depth, lent})) {}

  ~Feed() {
    // A forked child has no threads to join, and may find any of their locks held.
    if (is_inherited()) std::ignore = prefetcher_.release();
  }

  bool is_inherited() const { return process_.is_inherited(); }

  void lend(py::object owner, std::uintptr_t address) {
    Prefetcher& threads = prefetcher();
    owners_.push_back(std::move(owner));
    threads.lend(reinterpret_cast<std::byte*>(address));
  }

  py::object next() {
    const double waited = prefetcher().is_ready() ? 0 : wait();
    std::optional<Batch> batch = prefetcher().take();
    if (!batch) return py::none();
    const Counts& counts = batch->counts;
    py::tuple sides(sides_);
    for (u64 i = 0; i < sides_; ++i) {
      const Scalars& side = counts.sides[i];
      sides[i] = py::make_tuple(side.segments, side.max_seqlen, side.num_targets, side.num_labels);
    }
    return py::make_tuple(owner_of(std::move(batch->block)), counts.rows, counts.tokens, waited,
                          counts.width, counts.used_bytes, std::move(sides));
  }

  void stop() {
    if (is_inherited()) return;
    run_without_gil([this] { prefetcher_->stop(); });
    owners_.clear();
  }

 private:
  Prefetcher& prefetcher() const {
    if (is_inherited()) {
      throw ConfigError("this loader was running when the process forked, and its threads stayed ",
                        "behind. Call reset(), or make the loader in this process.");
    }
    return *prefetcher_;
  }

  double wait() {
    const auto start = std::chrono::steady_clock::now();
    // Another thread may take the batch before this one has the GIL back.
    do {
      run_without_gil([this] {
        while (!prefetcher_->wait_for(std::chrono::milliseconds(50))) check_interrupt();
      });
      if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    } while (!prefetcher_->is_ready());
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  py::object owner_of(BlockPool::Block block) {
    if (block.get_deleter().pool == nullptr) {
      py::object owner = std::move(owners_.front());
      owners_.pop_front();
      return owner;
    }
    const auto* const bytes = reinterpret_cast<const u8*>(block.get());
    const py::capsule keeper(new BlockPool::Block(std::move(block)),
                             [](void* kept) { delete static_cast<BlockPool::Block*>(kept); });
    return py::array_t<u8>(static_cast<py::ssize_t>(block_bytes_), bytes, keeper);
  }

  ProcessMark process_;
  u64 block_bytes_;
  u64 sides_;
  std::deque<py::object> owners_;  // Before the prefetcher, so that they outlive its threads.
  std::unique_ptr<Prefetcher> prefetcher_;
};

FillSpec make_spec(const std::vector<std::string>& fields, u64 batch_size, u64 seq_len,
                   bool wide_ids, std::optional<u64> max_segments, std::vector<i64> pad_ids,
                   Segments segments, std::optional<MaskedLM> transform,
                   std::optional<EndOfDocument> end_of_document,
                   const std::optional<std::string>& compact) {
  if (pad_ids.empty() || pad_ids.size() > kMostSides) throw py::value_error("wrong sides");
  return {BlockLayout(fields, {batch_size, seq_len, wide_ids, max_segments, pad_ids.size()}),
          std::move(pad_ids),
          segments,
          std::move(transform),
          end_of_document,
          compact ? TokenType::named(*compact) : std::nullopt};
}

py::list list_regions(const FillSpec& spec) {
  py::list regions;
  for (const Region& region : spec.layout.regions()) {
    regions.append(py::make_tuple(region.field, region.dtype, region.offset, region.shape));
  }
  return regions;
}

MaskedLM make_masked_lm(i64 mask_id, u64 low, u64 high, std::vector<i64> special_ids, double rate,
                        double mask_share, double random_share, u64 seed,
                        const std::vector<std::string>& names) {
  return {
      {mask_id, {low, high}, std::move(special_ids), rate, mask_share, random_share}, seed, names};
}

}  // namespace

void bind_feed(py::module_& module) {
  module.attr("FIELDS") = kFieldNames;
  py::enum_<Segments>(module, "Segments")
      .value("whole_row", Segments::kWholeRow)
      .value("pieces", Segments::kPieces)
      .value("documents", Segments::kDocuments);
  py::class_<MaskedLM>(module, "MaskedLM").def(py::init(&make_masked_lm));
  py::class_<EndOfDocument>(module, "EndOfDocument").def(py::init<u64, bool, bool>());
  py::class_<FillSpec>(module, "FillSpec")
      .def(py::init(&make_spec))
      .def_property_readonly("block_bytes", &FillSpec::block_bytes)
      .def("expansion",
           [](const FillSpec& self) {
             const Expansion expansion = self.expansion();
             return py::bytes(reinterpret_cast<const char*>(&expansion), sizeof expansion);
           })
      .def_property_readonly("fields_bytes",
                             [](const FillSpec& self) { return self.layout.block_bytes(); })
      .def("regions", &list_regions);
  module.def("expand_on_host", [](std::string_view layout, std::uintptr_t compact,
                                  std::uintptr_t block, i64 segments) {
    const Expander expander = expander_of(layout, compact, block, segments);
    for (i64 index = 0; index < expander.size(); ++index) expander(index);
  });
  py::class_<Feed>(module, "Feed")
      .def(py::init<std::shared_ptr<RowSource>, const Slicing&, const FillSpec&, u64, u64, bool>())
      .def_property_readonly("is_inherited", &Feed::is_inherited)
      .def("lend", &Feed::lend)
      .def("next", &Feed::next)
      .def("stop", &Feed::stop);
}

}  // namespace tokenfeed

#include "base/error.h"
#include "base/fork.h"
#include "base/interrupt.h"
#include "bindings/bindings.h"
#include "bindings/expander.h"
#include "prefetch/prefetcher.h"

namespace tokenfeed {
namespace {

/// A prefetcher, with the Python objects that own the memory lent to it.
class Run {
 public:
  /// If `wrap` is not None, it makes a tensor of each field's array. Otherwise buffers come whole.
  Run(std::shared_ptr<RowSource> source, const Slicing& slicing, const FillSpec& spec,
      u64 num_threads, u64 depth, bool lent, py::object wrap)
      : layout_(spec.layout),
        buffer_bytes_(spec.buffer_bytes()),
        wrap_(std::move(wrap)),
        prefetcher_(std::make_unique<Prefetcher>(std::move(source), slicing, spec,
                                                 PrefetchOptions{num_threads, depth, lent})) {
    for (const Region& region : layout_.regions()) dtypes_.emplace_back(std::string(region.dtype));
  }

  ~Run() {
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
    py::list values;
    for (const Scalars& side : std::span(counts.sides).first(layout_.shape().sides)) {
      for (const u64 value : {side.segments, side.max_seqlen, side.num_targets, side.num_labels}) {
        values.append(value);
      }
    }
    values.append(false);
    std::byte* const buffer = batch->buffer.get();
    const py::object owner = owner_of(std::move(batch->buffer));
    if (!wrap_.is_none()) {
      append_tensors(buffer, owner, counts, values);
    } else if (py::isinstance<py::capsule>(owner)) {
      values.append(py::array_t<u8>(static_cast<py::ssize_t>(buffer_bytes_),
                                    reinterpret_cast<u8*>(buffer), owner));
    } else {
      values.append(owner);
    }
    return py::make_tuple(std::move(values), counts.rows, counts.tokens, waited, counts.width,
                          counts.used_bytes);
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

  py::object owner_of(BufferPool::Buffer buffer) {
    if (buffer.get_deleter().pool == nullptr) {
      py::object owner = std::move(owners_.front());
      owners_.pop_front();
      return owner;
    }
    return py::capsule(new BufferPool::Buffer(std::move(buffer)),
                       [](void* kept) { delete static_cast<BufferPool::Buffer*>(kept); });
  }

  // Here and not in Python, where it took as long as filling a small batch.
  void append_tensors(std::byte* buffer, py::handle owner, const Counts& counts, py::list& values) {
    for (u64 side = 0; side < layout_.shape().sides; ++side, buffer += layout_.side_bytes()) {
      for (u64 i = 0; i < dtypes_.size(); ++i) {
        const Region& region = layout_.regions()[i];
        std::vector<py::ssize_t> shape(region.shape.begin(), region.shape.end());
        if (region.field == "cu_seqlens")
          shape[0] = static_cast<i64>(counts.sides[side].segments + 1);
        const py::array array(dtypes_[i], std::move(shape), buffer + region.offset, owner);
        PyObject* const tensor = PyObject_CallOneArg(wrap_.ptr(), array.ptr());
        if (tensor == nullptr) throw py::error_already_set();
        values.append(py::reinterpret_steal<py::object>(tensor));
      }
    }
  }

  ProcessMark process_;
  BufferLayout layout_;
  u64 buffer_bytes_;
  py::object wrap_;
  std::vector<py::dtype> dtypes_;
  std::deque<py::object> owners_;  // Before the prefetcher, so that they outlive its threads.
  std::unique_ptr<Prefetcher> prefetcher_;
};

FillSpec make_spec(const std::vector<std::string>& fields, u64 batch_size, u64 seq_len,
                   bool wide_ids, std::optional<u64> max_segments, std::vector<i64> pad_ids,
                   Segmentation segmentation, std::optional<MaskedLM> transform,
                   std::optional<EndOfDocument> end_of_document,
                   const std::optional<std::string>& compact) {
  if (pad_ids.empty() || pad_ids.size() > kMostSides) throw py::value_error("wrong sides");
  return {BufferLayout(fields, {batch_size, seq_len, wide_ids, max_segments, pad_ids.size()}),
          std::move(pad_ids),
          segmentation,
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
  module.attr("FIELDS") = field_names();
  py::enum_<Segmentation>(module, "Segmentation")
      .value("whole_row", Segmentation::kWholeRow)
      .value("pieces", Segmentation::kPieces)
      .value("documents", Segmentation::kDocuments);
  py::class_<MaskedLM>(module, "MaskedLM").def(py::init(&make_masked_lm));
  py::class_<EndOfDocument>(module, "EndOfDocument").def(py::init<u64, bool, bool>());
  py::class_<FillSpec>(module, "FillSpec")
      .def(py::init(&make_spec))
      .def_property_readonly("buffer_bytes", &FillSpec::buffer_bytes)
      .def("expansion",
           [](const FillSpec& self) {
             const Expansion expansion = self.expansion();
             return py::bytes(reinterpret_cast<const char*>(&expansion), sizeof expansion);
           })
      .def_property_readonly("side_bytes",
                             [](const FillSpec& self) { return self.layout.side_bytes(); })
      .def("regions", &list_regions);
  module.def("expand_on_host", [](std::string_view layout, std::uintptr_t compact,
                                  std::uintptr_t buffer, u64 segments) {
    const Expander expander = expander_of(layout, compact, buffer, segments);
    for (u64 index = 0; index < expander.size(); ++index) expander(index);
  });
  py::class_<Run>(module, "Run")
      .def(py::init<std::shared_ptr<RowSource>, const Slicing&, const FillSpec&, u64, u64, bool,
                    py::object>())
      .def_property_readonly("is_inherited", &Run::is_inherited)
      .def("lend", &Run::lend)
      .def("next", &Run::next)
      .def("stop", &Run::stop);
}

}  // namespace tokenfeed

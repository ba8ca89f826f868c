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
  /// `wrap` turns a field's NumPy array into a tensor. If it is None, `next` leaves the tensors
  /// out, and Python makes them from the whole buffer.
  Run(std::shared_ptr<RowSource> source, const Slicing& slicing, const FillSpec& spec,
      u64 num_threads, u64 depth, bool lent, py::object wrap)
      : layout_(spec.layout),
        buffer_bytes_(spec.buffer_bytes()),
        wrap_(std::move(wrap)),
        prefetcher_(std::make_unique<Prefetcher>(std::move(source), slicing, spec,
                                                 PrefetchOptions{num_threads, depth, lent})) {
    for (const Region& at : layout_.regions())
      tensors_.emplace_back(at.field, std::string(at.dtype));
    if (wrap_.is_none()) scalars_.emplace_back("segments", &Scalars::segments);
    if (layout_.has(kMaxSeqlen)) scalars_.emplace_back("max_seqlen", &Scalars::max_seqlen);
    if (layout_.has(kNumTargets)) scalars_.emplace_back("num_targets", &Scalars::num_targets);
    if (layout_.has(kNumLabels)) scalars_.emplace_back("num_labels", &Scalars::num_labels);
  }

  ~Run() {
    // A forked child leaks the prefetcher on purpose. It has none of the threads to join, and may
    // find any of their locks held.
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
    std::byte* const buffer = batch->buffer.get();
    py::object owner = owner_of(std::move(batch->buffer));
    py::list sides;
    for (u64 side = 0; side < layout_.shape().sides; ++side) {
      sides.append(fields_of(buffer + side * layout_.side_bytes(), owner, counts.sides[side]));
    }
    if (wrap_.is_none() && py::isinstance<py::capsule>(owner)) {
      const auto size = static_cast<py::ssize_t>(buffer_bytes_);
      owner = py::array_t<u8>(size, reinterpret_cast<u8*>(buffer), owner);
    }
    return py::make_tuple(sides, counts.rows, counts.tokens, waited, counts.width, owner,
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
    // This is a loop because another thread may take the batch before this one has the GIL back.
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

  /// One side's fields, by name. The tensors are made here, as making them in Python takes as long
  /// as filling them.
  py::dict fields_of(std::byte* buffer, py::handle owner, const Scalars& scalars) const {
    py::dict fields;
    for (const auto& [name, member] : scalars_) fields[name] = scalars.*member;
    for (u64 i = 0; i < tensors_.size() && !wrap_.is_none(); ++i) {
      const Region& region = layout_.regions()[i];
      std::vector<py::ssize_t> shape(region.shape.begin(), region.shape.end());
      if (region.field == "cu_seqlens") shape[0] = static_cast<i64>(scalars.segments + 1);
      const py::array array(tensors_[i].second, std::move(shape), buffer + region.offset, owner);
      PyObject* const tensor = PyObject_CallOneArg(wrap_.ptr(), array.ptr());
      if (tensor == nullptr) throw py::error_already_set();
      fields[tensors_[i].first] = py::reinterpret_steal<py::object>(tensor);
    }
    return fields;
  }

  ProcessMark process_;
  BufferLayout layout_;
  u64 buffer_bytes_;
  py::object wrap_;
  // The fields' names and dtypes as Python objects. Making these for each batch would take longer
  // than the rest of handing it over.
  std::vector<std::pair<py::str, py::dtype>> tensors_;
  std::vector<std::pair<py::str, u64 Scalars::*>> scalars_;
  // The owners of the lent buffers. They are declared before `prefetcher_`, so that they outlive
  // its threads.
  std::deque<py::object> owners_;
  std::unique_ptr<Prefetcher> prefetcher_;
};

/// `contents` is the `Contents` of _batches/fields.py.
FillSpec make_spec(py::handle contents, const std::vector<std::string>& fields, u64 batch_size) {
  const auto pad_ids = get<std::vector<i64>>(contents, "pad_ids");
  if (pad_ids.empty() || pad_ids.size() > kMostSides) throw py::value_error("wrong sides");
  const BatchShape shape{batch_size, get<u64>(contents, "seq_len"), get<bool>(contents, "wide_ids"),
                         get<std::optional<u64>>(contents, "max_segments"), pad_ids.size()};
  return {BufferLayout(fields, shape),
          pad_ids,
          get<Segmentation>(contents, "segmentation", kSegmentations),
          get<std::optional<MaskedLM>>(contents, "transform"),
          get<std::optional<EndOfDocument>>(contents, "end_of_document"),
          get_type(contents, "compact")};
}

py::list list_regions(const FillSpec& spec) {
  py::list regions;
  for (const Region& region : spec.layout.regions()) {
    regions.append(py::make_tuple(region.field, region.dtype, region.offset, region.shape));
  }
  return regions;
}

/// `given` is a tokenfeed.MaskedLM, and `names` are those of the sources.
MaskedLM make_masked_lm(py::handle given, u64 seed, const std::vector<std::string>& names) {
  const Range replacements{get<u64>(given, "_low"), get<u64>(given, "_high")};
  return {{get<i64>(given, "_mask_id"), replacements, get<std::vector<i64>>(given, "_special_ids"),
           get<double>(given, "_rate"), get<double>(given, "_mask_share"),
           get<double>(given, "_random_share")},
          seed,
          names};
}

}  // namespace

void bind_run(py::module_& module) {
  module.attr("FIELDS") = field_names();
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

#include "base/error.h"
#include "base/fork.h"
#include "base/interrupt.h"
#include "bindings/bindings.h"
#include "bindings/expander.h"
#include "bindings/tensors.h"
#include "prefetch/prefetcher.h"

namespace tokenfeed {
namespace {

using Keys = std::vector<std::tuple<py::str, u64, std::string>>;
using SharedBuffer = std::shared_ptr<BufferPool::Buffer>;

/// A prefetcher, with the Python objects that own the memory lent to it.
struct Workshop {
  ProcessMark process;
  std::deque<py::object> owners;  ///< Declared first, so that they outlive the threads.
  std::optional<Prefetcher> prefetcher;
};

/// The workshops that could not be freed with their runs, because a thread was stuck in a read. The
/// GIL guards the list. It is never destroyed, so that those threads don't keep the process alive.
std::vector<std::unique_ptr<Workshop>>& leftovers = *new std::vector<std::unique_ptr<Workshop>>;

/// Frees a workshop that has been told to stop, and any earlier ones, if their threads have ended.
/// A forked child keeps its parent's for good: it has none of the threads, and may find their locks
/// held.
void retire(std::unique_ptr<Workshop> workshop) {
  leftovers.push_back(std::move(workshop));
  // Freeing an owner can run Python code that comes back here, so the list is taken out first.
  for (auto& each : std::exchange(leftovers, {})) {
    if (each->process.is_inherited() || !each->prefetcher->stop())
      leftovers.push_back(std::move(each));
  }
}

/// Hands a prefetcher's batches to Python.
class Run {
 public:
  /// `keys` has each key of a batch, with its side and the name of its field. `torch` is that
  /// module. The stub in _core.pyi says what happens if it is None.
  Run(std::shared_ptr<RowSource> source, const Slicing& slicing, const FillSpec& spec,
      const Keys& keys, u64 num_threads, u64 depth, bool lent, u64 bundle_bytes, py::handle torch)
      : layout_(spec.layout), is_trimmed_(spec.trim > 0), buffer_bytes_(spec.buffer_bytes()) {
    if (!torch.is_none()) tensors_.emplace(torch);
    for (const auto& [key, side, name] : keys) {
      const auto field = Field(std::ranges::find(kFields, name, &FieldInfo::name) - kFields);
      const bool is_tensor = field != kNumFields && kFields[field].per != Per::kBatch;
      const py::dtype dtype =
          is_tensor ? py::dtype(std::string(layout_.region(field).dtype)) : py::dtype();
      entries_.push_back({key, side, field, dtype});
    }
    workshop_->prefetcher.emplace(std::move(source), slicing, spec,
                                  PrefetchOptions{num_threads, depth, lent, bundle_bytes});
  }

  ~Run() {
    stop();
    retire(std::move(workshop_));
  }

  bool is_inherited() const { return workshop_->process.is_inherited(); }

  void lend(py::object owner, std::uintptr_t address) {
    Prefetcher& threads = prefetcher();
    workshop_->owners.push_back(std::move(owner));
    threads.lend(reinterpret_cast<std::byte*>(address));
  }

  py::tuple next() {
    const double waited = prefetcher().is_ready() ? 0 : wait();
    std::optional<Batch> batch = prefetcher().take();
    if (!batch) throw py::stop_iteration();
    const Counts& counts = batch->counts;
    if (is_trimmed_) layout_.set_seq_len(counts.width / layout_.shape().sides);
    const auto buffer = std::make_shared<BufferPool::Buffer>(std::move(batch->buffer));
    py::dict fields;
    if (!tensors_) {
      fields["_buffer"] =
          py::make_tuple(whole(buffer), counts.used_bytes, counts.sides[0].segments);
    }
    py::object made[kMostSides][kNumFields + 1];  // Two keys for one field share one tensor.
    for (const Entry& entry : entries_) {
      py::object& value = made[entry.side][entry.field];
      if (!value) value = value_of(entry, buffer, counts.sides[entry.side]);
      fields[entry.key] = value;
    }
    return py::make_tuple(fields, counts.rows, counts.tokens, waited, counts.width, counts.hazards);
  }

  void stop() {
    if (is_inherited()) return;
    bool has_ended = false;
    run_without_gil([&] { has_ended = prefetcher().stop(); });
    if (has_ended) std::exchange(workshop_->owners, {});
  }

 private:
  /// One key of a batch. Making its Python objects anew for each batch would be slow.
  struct Entry {
    py::str key;
    u64 side;
    Field field;  ///< kNumFields for a name that is not a field's.
    py::dtype dtype;
  };

  Prefetcher& prefetcher() const {
    if (is_inherited()) {
      throw ConfigError("this loader was running when the process forked, and its threads stayed ",
                        "behind. Call reset(), or make the loader in this process.");
    }
    return *workshop_->prefetcher;
  }

  double wait() {
    const auto start = std::chrono::steady_clock::now();
    // This is a loop because another thread may take the batch before this one has the GIL back.
    do {
      run_without_gil([this] {
        while (!prefetcher().wait_for(kPollInterval)) check_interrupt();
      });
      if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    } while (!prefetcher().is_ready());
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  /// The object that was lent for this buffer, or else an array of its bytes.
  py::object whole(const SharedBuffer& buffer) {
    if (buffer->get_deleter().pool != nullptr) {
      const auto size = static_cast<py::ssize_t>(buffer_bytes_);
      return py::array(size, reinterpret_cast<u8*>(buffer->get()), capsule_of(buffer));
    }
    py::object owner = std::move(workshop_->owners.front());
    workshop_->owners.pop_front();
    return owner;
  }

  /// The tensors are made here, as making them in Python takes as long as filling them.
  py::object value_of(const Entry& entry, const SharedBuffer& buffer, const Scalars& side) const {
    if (entry.field == kNumFields) return py::bool_(false);  // transformers' use_cache.
    if (entry.field == kMaxSeqlen) return py::int_(side.max_seqlen);
    if (entry.field == kNumTargets) return py::int_(side.num_targets);
    if (entry.field == kNumLabels) return py::int_(side.num_labels);
    if (entry.field == kNumPairs) return py::int_(side.num_pairs);
    if (entry.field == kNumItems) return py::float_(side.num_items);
    const Region& region = layout_.region(entry.field);
    i64 sizes[]{static_cast<i64>(region.rows), static_cast<i64>(region.columns)};
    const std::span<i64> shape(sizes, region.columns > 0 ? 2 : 1);
    if (kFields[entry.field].per == Per::kSegmentEdge)
      shape[0] = static_cast<i64>(side.segments + 1);
    if (kFields[entry.field].per == Per::kPair) shape[0] = static_cast<i64>(side.own_pairs);
    const u64 offset = entry.side * layout_.side_bytes() + layout_.offsets().bytes[entry.field];
    if (tensors_) return tensors_->make(buffer->get() + offset, entry.dtype, shape, buffer);
    const py::tuple listed = py::cast(std::vector(shape.begin(), shape.end()));
    return py::make_tuple(region.dtype, offset) + listed;
  }

  BufferLayout layout_;  ///< That of the latest batch.
  bool is_trimmed_;
  u64 buffer_bytes_;
  std::optional<TensorMaker> tensors_;
  std::vector<Entry> entries_;
  std::unique_ptr<Workshop> workshop_ = std::make_unique<Workshop>();
};

/// `contents` is the `Contents` of _run/contents.py.
FillSpec make_spec(py::handle contents, const std::vector<std::string>& fields, u64 batch_size,
                   std::optional<u64> max_segments) {
  const auto pad_ids = get<std::vector<i64>>(contents, "pad_ids");
  if (pad_ids.empty() || pad_ids.size() > kMostSides) throw py::value_error("wrong sides");
  const py::object settings = contents.attr("settings");
  const py::object part = settings.attr("slice");
  const Slice slice{get<u32>(part, "rank"), get<u32>(part, "size"),
                    get<SliceLayout>(part, "layout", kSliceLayouts)};
  const BatchShape shape{batch_size,
                         get<u64>(settings, "seq_len"),
                         get<bool>(settings, "has_wide_ids"),
                         max_segments,
                         pad_ids.size(),
                         get<u64>(settings, "pad_segments_to"),
                         slice};
  return {BufferLayout(fields, shape),
          pad_ids,
          get<Segmentation>(contents, "segmentation", kSegmentations),
          get<std::optional<MaskedLM>>(contents, "transform"),
          get<std::optional<EndOfDocument>>(contents, "end_of_document"),
          get_type(contents, "compact"),
          get<i64>(settings, "first_position"),
          get<i64>(settings, "ignore_index"),
          get<std::vector<bool>>(settings, "bos_targets"),
          get<bool>(contents, "has_losses_by_id"),
          get<std::optional<u64>>(settings, "trim").value_or(0),
          get<std::vector<std::shared_ptr<Ends>>>(contents, "documents")};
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
  module.attr("SLICE_LAYOUTS") = std::to_array(kSliceLayouts);
  module.attr("HAZARDS") = std::to_array(kHazards);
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
                             [](const FillSpec& self) { return self.layout.side_bytes(); });
  module.def("expand_on_host", [](std::string_view layout, std::uintptr_t compact,
                                  std::uintptr_t buffer, u64 segments) {
    const Expander expander = expander_of(layout, compact, buffer, segments);
    for (u64 index = 0; index < expander.size(); ++index) expander(index);
  });
  py::class_<Run>(module, "Run")
      .def(py::init<std::shared_ptr<RowSource>, const Slicing&, const FillSpec&, const Keys&, u64,
                    u64, bool, u64, py::handle>())
      .def_property_readonly("is_inherited", &Run::is_inherited)
      .def("lend", &Run::lend)
      .def("__next__", &Run::next)
      .def("close", &Run::stop);
}

}  // namespace tokenfeed

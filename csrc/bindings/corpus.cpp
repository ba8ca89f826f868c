#include "corpus/corpus.h"

#include "base/interrupt.h"
#include "bindings/bindings.h"
#include "corpus/documents.h"
#include "corpus/excerpt.h"

namespace tokenfeed {
namespace {

/// Reads `files.<name>`, which is None or a `Bytes` of _formats/format.py. If the `Bytes` has an
/// array, the array is copied. `find_remote` is None, or gives a URL's RemoteFile and None for a
/// path.
std::optional<Bytes> get_bytes(py::handle files, const char* name, py::handle find_remote) {
  const py::object described = attribute(files, name);
  if (described.is_none()) return std::nullopt;
  const auto path = py::reinterpret_steal<py::bytes>(
      PyUnicode_EncodeFSDefault(attribute(described, "path").ptr()));
  if (!path) throw py::error_already_set();
  Bytes bytes{path, get<u64>(described, "offset")};
  if (const py::object given = attribute(described, "array"); !given.is_none()) {
    const auto array = py::array::ensure(given, py::array::c_style);
    const auto copy = std::make_shared<Memory>(static_cast<u64>(array.nbytes()));
    std::copy_n(static_cast<const std::byte*>(array.data()), copy->size(), copy->data());
    bytes.memory = copy;
  } else if (!find_remote.is_none()) {
    bytes.remote = find_remote(attribute(described, "path")).cast<std::shared_ptr<RemoteFile>>();
  }
  return bytes;
}

/// Opens a corpus, given a list of `ShardFiles`, and the `Options` and `Vocabulary` of
/// _formats/opening.py.
Corpus open_corpus(const py::list& shards, py::handle options, py::handle known,
                   py::handle find_remote) {
  using Name = std::optional<std::string>;
  using Id = std::optional<u64>;
  std::vector<ShardSource> sources;
  sources.reserve(shards.size());
  for (const py::handle files : shards) {
    const auto bytes = [&](const char* name) { return get_bytes(files, name, find_remote); };
    sources.push_back({*bytes("tokens"), get<Name>(files, "parser"), get_type(files, "dtype"),
                       bytes("index"), bytes("ends"), bytes("mask"), bytes("weights"),
                       bytes("pairs"), bytes("delimiters"), get<u64>(files, "indexed_tokens"),
                       get<bool>(files, "ends_series"), get<std::string>(files, "foreign")});
    if (find_remote.is_none()) continue;
    sources.back().is_index_unchecked = get<bool>(files, "is_index_unchecked");
    sources.back().table = bytes("table_bytes");
  }
  const Vocabulary vocabulary{get<Id>(options, "eos_id"), get<Id>(options, "starting_id"),
                              get<Id>(known, "size"), get<Id>(known, "first_id"),
                              get<Id>(known, "last_id")};
  const ShardOptions all{get<Name>(options, "parser"), get_type(options, "dtype"), vocabulary,
                         get<IoMode>(options, "io", kIoModes)};
  const bool has_files =
      std::ranges::any_of(sources, [](auto& each) { return !each.tokens.memory; });
  return read_without_gil(has_files,
                          [sources = std::move(sources), all] { return Corpus(sources, all); });
}

py::list list_shards(const Corpus& corpus) {
  py::list shards;
  for (const Shard& shard : corpus.shards()) {
    shards.append(py::make_tuple(shard.format, shard.layout.num_tokens, shard.layout.warning,
                                 shard.kind().layout.boundaries != nullptr));
  }
  return shards;
}

/// Calls `read` with a corpus that has these tokens. From afar, a selection's many parts are first
/// fetched at once.
template <class Fn>
void with_tokens(const Corpus& corpus, Range tokens, Reads reads, Fn&& read) {
  if (corpus.selection() == nullptr || !corpus.is_distant()) return read(corpus);
  Excerpt excerpt(reads);
  excerpt.add(excerpt.add_group(corpus), tokens);
  excerpt.wait();
  read(excerpt.corpus(0));
}

py::array read_tokens(const Corpus& self, u64 start, u64 stop) {
  auto tokens = read_corpus(self, [=](const Corpus& corpus) {
    constexpr u64 kStep = 1 << 24;
    const u64 width = corpus.type().width;
    auto out = std::make_unique<Memory>((stop - start) * width);
    for (u64 at = start; at < stop; at += kStep) {
      check_interrupt();
      const Range part{at, std::min(at + kStep, stop)};
      with_tokens(corpus, part, {},
                  [&](const Corpus& near) { near.read(part, out->data() + (at - start) * width); });
    }
    return out;
  });
  return array_of(std::move(tokens), py::dtype(self.type().name()));
}

py::array read_weights(const Corpus& self, u64 start, u64 stop) {
  auto weights = read_corpus(self, [=](const Corpus& corpus) {
    auto out = std::make_unique<Memory>((stop - start) * sizeof(float));
    Scratch scratch;
    with_tokens(corpus, {start, stop}, {.ids = false}, [&](const Corpus& near) {
      near.read_weights({start, stop}, scratch, reinterpret_cast<float*>(out->data()));
    });
    return out;
  });
  return array_of(std::move(weights), py::dtype::of<float>());
}

py::array_t<i64> edges_around(const Corpus& self, u64 start, u64 stop) {
  const std::vector<u64> edges = read_corpus(self, [=](const Corpus& corpus) {
    return DocumentFinder(corpus).edges_around({start, stop});
  });
  return py::array_t<i64>(std::ssize(edges), reinterpret_cast<const i64*>(edges.data()));
}

py::array_t<Pair> read_pairs(const Corpus& self, u64 start, u64 stop) {
  const std::vector<Pair> pairs = read_corpus(self, [=](const Corpus& corpus) {
    std::vector<Pair> found;
    corpus.find_pairs({start, stop}, found);
    return found;
  });
  return py::array_t<Pair>(std::ssize(pairs), pairs.data());
}

/// Python holds ranges as an array with a line for each.
std::span<const Range> ranges_in(const Array<i64>& lines) {
  return {reinterpret_cast<const Range*>(lines.data()), static_cast<u64>(lines.size()) / 2};
}

Array<i64> list_exclusions(const Corpus& self) {
  const auto ranges = self.exclusions() ? self.exclusions()->ranges() : std::vector<Range>();
  return Array<i64>({std::ssize(ranges), py::ssize_t{2}},
                    reinterpret_cast<const i64*>(ranges.data()));
}

Corpus without(const Corpus& self, const Array<i64>& lines) {
  const std::span<const Range> ranges = ranges_in(lines);
  return self.without({ranges.begin(), ranges.end()});
}

Corpus select(const Corpus& self, const Array<i64>& lines, const Array<bool>& are_single) {
  return self.select(ranges_in(lines), {are_single.data(), static_cast<u64>(are_single.size())});
}

std::pair<Array<i64>, Array<bool>> list_extracts(const Corpus& self) {
  const Selection* const selection = self.selection();
  const py::ssize_t count = selection ? static_cast<py::ssize_t>(selection->size()) : 1;
  Array<i64> lines({count, py::ssize_t{2}});
  Array<bool> are_single(count);
  for (py::ssize_t i = 0; i < count; ++i) {
    const Extract each = selection ? (*selection)[static_cast<u64>(i)] : Extract{{0, self.size()}};
    reinterpret_cast<Range*>(lines.mutable_data())[i] = each.tokens;
    are_single.mutable_data()[i] = each.is_one_document;
  }
  return {lines, are_single};
}

Array<i64> in_files(const Corpus& self, const Array<i64>& positions) {
  Array<i64> found(positions.size());
  std::transform(positions.data(), positions.data() + positions.size(), found.mutable_data(),
                 [&](u64 position) {
                   if (position >= self.size()) throw py::index_error();
                   return self.range().begin + self.in_base(position).begin;
                 });
  return found;
}

std::pair<u64, u64> document_at(const Corpus& self, u64 position) {
  const py::array_t<i64> edges = edges_around(self, position, position + 1);
  return {edges.at(0), edges.at(edges.size() - 1)};
}

}  // namespace

void bind_corpus(py::module_& module) {
  PYBIND11_NUMPY_DTYPE(Pair, start, lengths, prompt_length, unused, logps);
  module.attr("PAIR") = py::dtype::of<Pair>();
  module.attr("IO_MODES") = std::to_array(kIoModes);
  py::class_<Corpus>(module, "Corpus")
      .def(py::init(&open_corpus))
      .def_property_readonly("num_tokens", &Corpus::size)
      .def_property_readonly("dtype", [](const Corpus& self) { return self.type().name(); })
      .def_property_readonly("has_documents", &has_documents)
      .def_property_readonly("boundary_rule", &boundary_rule)
      .def_property_readonly("first_id",
                             [](const Corpus& self) { return self.vocabulary().first_id; })
      .def_property_readonly("last_id",
                             [](const Corpus& self) { return self.vocabulary().last_id; })
      .def_property_readonly("is_remote", &Corpus::is_remote)
      .def_property_readonly("has_weights", &Corpus::has_weights)
      .def_property_readonly("has_pairs", &Corpus::has_pairs)
      .def_property_readonly("has_logps", &Corpus::has_logps)
      .def_property_readonly("has_exclusions",
                             [](const Corpus& self) { return self.exclusions() != nullptr; })
      .def("exclusions", &list_exclusions)
      .def("without", &without)
      .def_property_readonly(
          "range",
          [](const Corpus& self) { return std::pair(self.range().begin, self.range().end); })
      .def_property_readonly("is_selection",
                             [](const Corpus& self) { return self.selection() != nullptr; })
      .def_property_readonly(
          "is_in_order",
          [](const Corpus& self) { return !self.selection() || self.selection()->is_in_order(); })
      .def("select", &select)
      .def("extracts", &list_extracts)
      .def("selection_hash",
           [](const Corpus& self) { return self.selection() ? self.selection()->hash() : 0; })
      .def("in_files", &in_files)
      .def("weights", &read_weights)
      .def("pairs", &read_pairs)
      .def("edges_around", &edges_around)
      .def("shards", &list_shards)
      .def("tokens", &read_tokens)
      .def("slice",
           [](const Corpus& self, u64 start, u64 stop) { return self.slice({start, stop}); })
      .def("require_documents",
           [](const Corpus& self, const std::string& purpose) {
             read_corpus(self, [=](const Corpus& corpus) {
               require_documents(corpus, purpose);
               return true;
             });
           })
      .def("document_at", &document_at)
      .def("fingerprint", [](const Corpus& self, bool with_edges) {
        return read_corpus(self,
                           [=](const Corpus& corpus) { return fingerprint(corpus, with_edges); });
      });
}

}  // namespace tokenfeed

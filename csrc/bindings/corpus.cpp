#include "corpus/corpus.h"

#include <pybind11/stl/filesystem.h>

#include "base/interrupt.h"
#include "bindings/bindings.h"
#include "corpus/documents.h"
#include "corpus/fingerprint.h"

namespace tokenfeed {
namespace {

std::optional<TokenType> type_named(const std::optional<std::string>& dtype) {
  return dtype ? TokenType::named(*dtype) : std::nullopt;
}

/// From a tuple of a path, an offset, and an array that is copied or None.
Bytes bytes_from(py::handle described) {
  const auto parts = py::reinterpret_borrow<py::tuple>(described);
  Bytes bytes{parts[0].cast<std::filesystem::path>(), parts[1].cast<u64>()};
  if (!parts[2].is_none()) {
    const auto array = py::array::ensure(parts[2], py::array::c_style);
    const auto copy = std::make_shared<Memory>(static_cast<u64>(array.nbytes()));
    std::copy_n(static_cast<const std::byte*>(array.data()), copy->size(), copy->data());
    bytes.memory = copy;
  }
  return bytes;
}

/// From the `ShardFiles` of python/tokenfeed/_formats/format.py.
ShardSource source_from(py::handle files) {
  const auto column = [&](const char* name) -> std::optional<Bytes> {
    const py::object described = files.attr(name);
    return described.is_none() ? std::nullopt : std::optional(bytes_from(described));
  };
  using Name = std::optional<std::string>;
  return {*column("tokens"),
          files.attr("parser").cast<Name>(),
          type_named(files.attr("dtype").cast<Name>()),
          column("index"),
          column("ends"),
          column("mask"),
          column("weights"),
          column("pairs"),
          column("delimiters"),
          files.attr("indexed_tokens").cast<u64>(),
          files.attr("ends_series").cast<bool>(),
          files.attr("foreign").cast<std::string>()};
}

Corpus open_corpus(const py::list& shards, std::optional<std::string> parser,
                   std::optional<std::string> dtype, IoMode io, std::optional<u64> eos_id,
                   std::optional<u64> bos_id, std::optional<u64> vocab_size) {
  std::vector<ShardSource> sources;
  for (const py::handle files : shards) sources.push_back(source_from(files));
  const ShardOptions options{parser, type_named(dtype), {eos_id, bos_id, vocab_size}, io};
  return without_gil([&] { return Corpus(sources, options); });
}

py::list list_shards(const Corpus& corpus) {
  py::list shards;
  for (const Shard& shard : corpus.shards()) {
    shards.append(py::make_tuple(shard.format, shard.layout.num_tokens, shard.layout.warning,
                                 shard.layout.boundaries != nullptr));
  }
  return shards;
}

py::array read_tokens(const Corpus& corpus, u64 start, u64 stop) {
  constexpr u64 kStep = 1 << 24;
  py::array tokens(py::dtype(corpus.type().name()), static_cast<py::ssize_t>(stop - start));
  auto* const out = static_cast<std::byte*>(tokens.mutable_data());
  run_without_gil([&] {
    for (u64 at = start; at < stop; at += kStep) {
      check_interrupt();
      corpus.read({at, std::min(at + kStep, stop)}, out + (at - start) * corpus.type().width);
    }
  });
  return tokens;
}

py::array_t<float> read_weights(const Corpus& corpus, u64 start, u64 stop) {
  py::array_t<float> weights(static_cast<py::ssize_t>(stop - start));
  float* const out = weights.mutable_data();
  Scratch scratch;
  run_without_gil([&] { corpus.read_weights({start, stop}, scratch, out); });
  return weights;
}

py::array_t<i64> edges_around(const Corpus& corpus, u64 start, u64 stop) {
  const std::vector<u64> edges =
      without_gil([&] { return DocumentFinder(corpus).edges_around({start, stop}); });
  return py::array_t<i64>(std::ssize(edges), reinterpret_cast<const i64*>(edges.data()));
}

py::bytes read_pairs(const Corpus& corpus, u64 start, u64 stop) {
  std::vector<Pair> pairs;
  run_without_gil([&] { corpus.find_pairs({start, stop}, pairs); });
  return {reinterpret_cast<const char*>(pairs.data()), pairs.size() * sizeof(Pair)};
}

std::pair<u64, u64> as_pair(Range range) { return {range.begin, range.end}; }

}  // namespace

void bind_corpus(py::module_& module) {
  py::enum_<IoMode>(module, "IoMode")
      .value("auto", IoMode::kAuto)
      .value("mmap", IoMode::kMmap)
      .value("pread", IoMode::kPread);

  py::class_<Corpus>(module, "Corpus")
      .def(py::init(&open_corpus))
      .def_property_readonly("num_tokens", &Corpus::size)
      .def_property_readonly("dtype", [](const Corpus& self) { return self.type().name(); })
      .def_property_readonly("has_documents", &has_documents)
      .def_property_readonly("boundary_rule", &boundary_rule)
      .def_property_readonly("has_weights", &Corpus::has_weights)
      .def_property_readonly("has_pairs", &Corpus::has_pairs)
      .def_property_readonly("has_logps", &Corpus::has_logps)
      .def("weights", &read_weights)
      .def("pairs", &read_pairs)
      .def("edges_around", &edges_around)
      .def("shards", &list_shards)
      .def("tokens", &read_tokens)
      .def("slice",
           [](const Corpus& self, u64 start, u64 stop) { return self.slice({start, stop}); })
      .def("require_documents",
           [](const Corpus& self, const std::string& purpose) {
             run_without_gil([&] { require_documents(self, purpose); });
           })
      .def("document_at",
           [](const Corpus& self, u64 at) {
             return as_pair(without_gil([&] { return DocumentFinder(self).document_at(at); }));
           })
      .def("fingerprint",
           [](const Corpus& self) { return without_gil([&] { return fingerprint(self); }); });

  py::class_<DocumentTable>(module, "DocumentTable")
      .def(py::init(
          [](const Corpus& corpus) { return without_gil([&] { return DocumentTable(corpus); }); }))
      .def("__len__", &DocumentTable::size)
      .def("document", [](const DocumentTable& self, u64 number) {
        return as_pair(without_gil([&] { return self.document(number); }));
      });
}

}  // namespace tokenfeed

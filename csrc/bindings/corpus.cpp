#include "corpus/corpus.h"

#include "base/interrupt.h"
#include "bindings/bindings.h"
#include "corpus/documents.h"
#include "corpus/fingerprint.h"

namespace tokenfeed {
namespace {

using Pair = std::pair<u64, u64>;

Corpus open_corpus(const std::vector<std::string>& paths, std::optional<std::string> format,
                   std::optional<std::string> dtype, IoMode io, std::optional<u64> eos_id,
                   std::optional<u64> bos_id, std::optional<u64> vocab_size) {
  const ShardOptions options{format, dtype ? TokenType::named(*dtype) : std::nullopt, io};
  return without_gil([&] { return Corpus(paths, options, {eos_id, bos_id, vocab_size}); });
}

py::list list_shards(const Corpus& corpus) {
  py::list shards;
  for (const Shard& shard : corpus.shards()) {
    shards.append(py::make_tuple(decode(shard.file->path()), shard.format, shard.layout.num_tokens,
                                 shard.layout.warning));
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

Pair as_pair(Range range) { return {range.begin, range.end}; }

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

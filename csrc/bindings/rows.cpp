#include <array>

#include "bindings/bindings.h"
#include "stream/batcher.h"
#include "stream/dataset.h"

namespace tokenfeed {
namespace {

// Python holds a cursor as its four numbers.
using Cursors = std::vector<std::array<u64, 4>>;

Place place_of(u64 rows, const Cursors& cursors) {
  Place place{rows, {}};
  for (const auto& numbers : cursors) place.cursors.push_back(std::bit_cast<Cursor>(numbers));
  return place;
}

/// `named` has each source's name, corpus and weight. `given` is the `Order` of _order/stream.py.
std::shared_ptr<Dataset> make_dataset(
    const std::vector<std::tuple<std::string, Corpus, u64>>& named, py::handle given,
    std::optional<std::array<u64, 3>> geometry) {
  std::vector<Source> sources;
  for (const auto& [name, corpus, weight] : named) sources.push_back({name, corpus, weight});
  const Order order{get<u64>(given, "seq_len"),
                    get<Packing>(given, "packing", kPackings),
                    get<Overflow>(given, "overflow", kOverflows),
                    get<bool>(given, "shuffle"),
                    get<u64>(given, "seed"),
                    geometry ? std::bit_cast<Geometry>(*geometry) : Geometry{}};
  return std::make_shared<Dataset>(std::move(sources), order, get<bool>(given, "repeat"));
}

std::pair<u64, Cursors> advance(const Dataset& dataset, u64 rows, const Cursors& from, u64 count) {
  const Place to = without_gil([&] { return dataset.advance(place_of(rows, from), count); });
  Cursors cursors;
  for (const Cursor& at : to.cursors) cursors.push_back(std::bit_cast<Cursors::value_type>(at));
  return {to.rows, cursors};
}

/// For each row of the first batch, its pieces as (path, offset, length), cut at the files' edges.
py::list explain(std::shared_ptr<RowSource> source, const Slicing& slicing) {
  const std::vector<Corpus> corpora = source->corpora();
  const Rows rows =
      without_gil([&] { return Batcher(source, slicing, false).next().value().rows; });
  py::list explained;
  for (u64 i = 0; i < rows.size(); ++i) {
    py::list parts;
    for (const Piece& piece : rows.pieces(i)) {
      corpora[static_cast<u64>(rows.row(i).source)].for_each_extent(
          {piece.start, piece.end()}, [&](const Extent& part) {
            parts.append(py::make_tuple(decode(part.shard.file->path()), part.tokens.begin,
                                        part.tokens.size()));
          });
    }
    explained.append(parts);
  }
  return explained;
}

}  // namespace

void bind_rows(py::module_& module) {
  module.attr("PACKINGS") = std::to_array(kPackings);
  module.attr("OVERFLOWS") = std::to_array(kOverflows);
  module.attr("UNLIMITED") = kUnlimited;
  py::class_<RowSource, std::shared_ptr<RowSource>>(module, "RowSource");
  py::class_<Slicing>(module, "Slicing")
      .def(py::init<u64, u64, u64, bool, u64>())
      .def_readonly("batch_size", &Slicing::batch_size);
  module.def("explain", &explain);
  py::class_<Dataset, std::shared_ptr<Dataset>>(module, "Dataset")
      .def(py::init(&make_dataset))
      .def("advance", &advance)
      .def("rows_from",
           [](const Dataset& self, u64 rows, const Cursors& cursors) {
             return self.rows_from(place_of(rows, cursors));
           })
      .def("audit",
           [](const Dataset& self, u64 source) {
             const Tally tally = without_gil([&] { return self.audit(source); });
             return std::tuple(tally.rows, tally.tokens, tally.truncated_tokens,
                               tally.dropped_tokens);
           })
      .def("first_loss", [](const Dataset& self) -> py::object {
        const std::optional<std::string> loss = self.first_loss();
        return loss ? py::object(decode(*loss)) : py::none();
      });
}

}  // namespace tokenfeed

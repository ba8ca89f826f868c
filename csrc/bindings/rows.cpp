#include <array>

#include "bindings/bindings.h"
#include "stream/batcher.h"
#include "stream/dataset.h"

namespace tokenfeed {
namespace {

using Cursors = std::vector<std::tuple<u64, u64, u64, u64>>;

Place place_of(u64 rows, const Cursors& cursors) {
  Place place{rows, {}};
  for (const auto& [epoch, row, window, window_row] : cursors) {
    place.cursors.push_back({epoch, row, window, window_row});
  }
  return place;
}

std::shared_ptr<Dataset> make_dataset(
    const std::vector<std::tuple<std::string, Corpus, u64>>& named, u64 seq_len, Packing packing,
    Overflow overflow, bool shuffle, u64 seed, bool endless,
    std::optional<std::array<u64, 3>> geometry) {
  std::vector<Source> sources;
  for (const auto& [name, corpus, weight] : named) sources.push_back({name, corpus, weight});
  Order order{seq_len, packing, overflow, shuffle, seed, {}};
  if (geometry) order.geometry = {(*geometry)[0], (*geometry)[1], (*geometry)[2]};
  return std::make_shared<Dataset>(std::move(sources), order, endless);
}

std::pair<u64, Cursors> advance(const Dataset& dataset, u64 rows, const Cursors& from, u64 count) {
  const Place to = without_gil([&] { return dataset.advance(place_of(rows, from), count); });
  Cursors cursors;
  for (const Cursor& at : to.cursors)
    cursors.emplace_back(at.epoch, at.row, at.window, at.window_row);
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

void bind_dataset(py::module_& module) {
  py::enum_<Packing>(module, "Packing")
      .value("concat", Packing::kConcat)
      .value("greedy", Packing::kGreedy)
      .value("best_fit", Packing::kBestFit)
      .value("single", Packing::kSingle);
  py::enum_<Overflow>(module, "Overflow")
      .value("split", Overflow::kSplit)
      .value("truncate", Overflow::kTruncate)
      .value("drop", Overflow::kDrop)
      .value("error", Overflow::kError);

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

}  // namespace

void bind_rows(py::module_& module) {
  py::class_<RowSource, std::shared_ptr<RowSource>>(module, "RowSource");
  py::class_<Slicing>(module, "Slicing")
      .def(py::init<u64, u64, u64, bool, u64>())
      .def_readonly("batch_size", &Slicing::batch_size);
  module.attr("UNLIMITED") = kUnlimited;
  module.def("explain", &explain);
  bind_dataset(module);
}

}  // namespace tokenfeed

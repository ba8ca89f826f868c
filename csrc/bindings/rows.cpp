#include <array>

#include "bindings/bindings.h"
#include "corpus/crop.h"
#include "plan/blocks/block_order.h"
#include "plan/windows/window.h"
#include "stream/batcher.h"
#include "stream/dataset.h"

namespace tokenfeed {
namespace {

// Python holds a cursor as its four numbers, followed by the three of its grid if it has one. It
// holds a place as its rows and its cursors.
using Numbers = std::pair<u64, std::vector<std::vector<u64>>>;
using AllOfCursor = std::array<u64, 7>;
using Sizes = std::optional<std::array<u64, 6>>;

Cursor cursor_of(const std::vector<u64>& numbers) {
  AllOfCursor all{};
  std::copy_n(numbers.begin(), std::min(numbers.size(), all.size()), all.begin());
  return std::bit_cast<Cursor>(all);
}

std::vector<u64> numbers_of(const Cursor& cursor) {
  const auto all = std::bit_cast<AllOfCursor>(cursor);
  return {all.begin(), all.begin() + (cursor.grid.lanes > 0 ? 7 : 4)};
}

Place place_of(const Numbers& numbers) {
  Place place{numbers.first, {}};
  for (const auto& cursor : numbers.second) place.cursors.push_back(cursor_of(cursor));
  return place;
}

Numbers numbers_of(const Place& place) {
  Numbers numbers{place.rows, {}};
  for (const Cursor& cursor : place.cursors) numbers.second.push_back(numbers_of(cursor));
  return numbers;
}

std::array<u64, 6> numbers_of(const Tally& tally) {
  return std::bit_cast<std::array<u64, 6>>(tally);
}

/// `given` is the `Settings` of _settings/settings.py.
Order make_order(py::handle given, const Sizes& sizes) {
  return {get<u64>(given, "seq_len"),
          get<Packing>(given, "packing", kPackings),
          get<Overflow>(given, "overflow", kOverflows),
          py::bool_(py::object(given.attr("shuffle"))),
          get<u64>(given, "seed"),
          get<u64>(given, "num_lanes"),
          sizes ? std::bit_cast<Geometry>(*sizes) : Geometry{},
          get<u64>(given, "pad_segments_to"),
          get<bool>(given, "random_offset")};
}

/// `named` has each source's name, corpus and weight.
std::shared_ptr<Dataset> make_dataset(
    const std::vector<std::tuple<std::string, Corpus, u64>>& named, const Order& order,
    bool endless) {
  std::vector<Source> sources;
  for (const auto& [name, corpus, weight] : named) sources.push_back({name, corpus, weight});
  return std::make_shared<Dataset>(std::move(sources), order, endless);
}

u64 tokens_before(const Order& order, u64 num_tokens, const std::string& name,
                  const std::vector<u64>& numbers) {
  const Cursor cursor = cursor_of(numbers);
  if (!order.has_blocks()) return concat_tokens_before(num_tokens, order, name, cursor);
  return cursor.row == 0 ? 0 : BlockOrder(num_tokens, order, name, 1).tokens_before(cursor);
}

auto from_length(Order order, u64 old_length, u64 num_tokens, const std::string& name,
                 const std::vector<u64>& cursor) {
  const u64 seq_len = std::exchange(order.seq_len, old_length);
  const Relength moved = relength(num_tokens, order, name, cursor_of(cursor), seq_len);
  return std::tuple(numbers_of(moved.cursor), moved.skipped_tokens, moved.padding);
}

Numbers advance(std::shared_ptr<Dataset> self, const Numbers& from, u64 count) {
  const auto work = [=] { return self->advance(place_of(from), count); };
  return numbers_of(read_without_gil(self->moving_may_stall(), work));
}

Numbers between(std::shared_ptr<Dataset> self, const Numbers& first, const Numbers& last,
                u64 rows) {
  const auto work = [=] { return self->between(place_of(first), place_of(last), rows); };
  return numbers_of(read_without_gil(self->moving_may_stall(), work));
}

/// For each row of the first batch, its pieces as (path, offset, length), cut at the files' edges.
py::list explain(std::shared_ptr<RowSource> source, const Slicing& slicing) {
  const std::vector<Corpus> corpora = source->corpora();
  const Rows rows = read_without_gil(std::ranges::any_of(corpora, &Corpus::may_stall), [=] {
    const Rows planned = Batcher(source, slicing, false).next().value().rows;
    Rows cut;
    for (u64 i = 0; i < planned.size(); ++i) {
      const Row& row = planned.row(i);
      cut.add_row({row.source});
      cut.add_pieces(
          row.cropped.size() == 0
              ? planned.pieces(i)
              : Crop(corpus_of(row, corpora), row.cropped, planned.pieces(i)[0]).pieces());
    }
    return cut;
  });
  py::list explained;
  for (u64 i = 0; i < rows.size(); ++i) {
    py::list parts;
    for (const Piece& piece : rows.pieces(i)) {
      corpora[static_cast<u64>(rows.row(i).source)].for_each_extent<Look::kAsListed>(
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
  module.attr("MOST_LANES") = kMostLanes;
  py::class_<RowSource, std::shared_ptr<RowSource>>(module, "RowSource");
  py::class_<Order>(module, "Order")
      .def(py::init(&make_order))
      .def("tokens_before", &tokens_before)
      .def("from_length", &from_length)
      .def("count_windows", &Order::count_windows)
      .def("pack_sample", [](const Order& self, const Corpus& given, const std::string& name) {
        const auto pack = [=](const Corpus& corpus) { return pack_sample(corpus, self, name); };
        return numbers_of(read_corpus(given, pack));
      });
  py::class_<Slicing>(module, "Slicing")
      .def(py::init<u64, u64, u64, bool, u64>())
      .def("balance",
           [](Slicing& self, u64 steps, u64 skipped, const Order& order, u64 ranks,
              bool by_length) { self.balance = {steps, skipped, order, ranks, by_length}; })
      .def_readwrite("max_rows", &Slicing::max_rows)
      .def_readonly("batch_size", &Slicing::batch_size);
  module.def("explain", &explain);
  module.attr("CREDIT_BITS") = Schedule::kCreditBits;
  py::class_<Schedule>(module, "Schedule")
      .def(py::init<std::vector<Schedule::Share>, Order, bool, u64, std::vector<i64>>())
      .def("counts", &Schedule::counts);
  py::class_<Dataset, std::shared_ptr<Dataset>>(module, "Dataset")
      .def(py::init(&make_dataset))
      .def("reweighted", &Dataset::reweighted)
      .def("count_rows",
           [](std::shared_ptr<Dataset> self, u64 source) {
             return read_without_gil(self->moving_may_stall(),
                                     [=] { return self->count_rows(source); });
           })
      .def("free_blocks", &Dataset::free_blocks)
      .def("advance", &advance)
      .def("between", &between)
      .def("rows_from",
           [](const Dataset& self, const Numbers& from) { return self.rows_from(place_of(from)); })
      .def("bytes_held", [](const Dataset& self, const Numbers& at,
                            u64 ranks) { return self.bytes_held(place_of(at), ranks); })
      .def("audit",
           [](std::shared_ptr<Dataset> self, u64 source) {
             return numbers_of(
                 read_without_gil(self->may_stall(), [=] { return self->audit(source); }));
           })
      .def("first_loss", [](const Dataset& self) -> py::object {
        const std::optional<std::string> loss = self.first_loss();
        return loss ? py::object(decode(*loss)) : py::none();
      });
}

}  // namespace tokenfeed

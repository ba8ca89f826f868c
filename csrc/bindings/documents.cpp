#include "corpus/documents.h"

#include "base/interrupt.h"
#include "bindings/bindings.h"
#include "plan/permutation.h"

namespace tokenfeed {
namespace {

using Table = std::shared_ptr<DocumentTable>;

/// A NumPy array of int64 that takes over `values`.
py::array array_of(std::vector<u64> values) {
  const auto size = std::ssize(values);
  const auto* const first = reinterpret_cast<const i64*>(values.data());
  return py::array_t<i64>(size, first, capsule_of(std::move(values)));
}

py::array starts(Table self, const Array<i64>& given) {
  std::vector<u64> numbers = table_for(static_cast<u64>(given.size()));
  numbers.assign(given.data(), given.data() + given.size());
  const auto work = [self, numbers = std::make_shared<std::vector<u64>>(std::move(numbers))] {
    return self->starts(std::move(*numbers));
  };
  return array_of(read_without_gil(self->corpus().may_stall(), work));
}

std::vector<u64> ends(Table self) {
  return read_without_gil(self->corpus().may_stall(), [=] { return self->ends(); });
}

// Which documents a seeded split gives depends on this function, so it may never change.
py::array draw(u64 size, u64 seed, u64 start, u64 stop) {
  std::vector<u64> drawn(stop - start);
  run_without_gil([&] {
    const Permutation order(size, Key().with(seed).with("split").with(size));
    for (u64 i = 0; i < drawn.size(); ++i) {
      if (i % 4096 == 0) check_interrupt();
      drawn[i] = order(start + i);
    }
  });
  return array_of(std::move(drawn));
}

}  // namespace

void bind_documents(py::module_& module) {
  module.def("draw", &draw);
  py::class_<Ends, std::shared_ptr<Ends>>(module, "Ends");
  py::class_<DocumentTable, Table>(module, "DocumentTable")
      .def(py::init([](const Corpus& given) {
        return read_corpus(given, [](const Corpus& corpus) { return DocumentTable(corpus); });
      }))
      .def("__len__", &DocumentTable::size)
      .def("starts", &starts)
      .def("ends", [](Table self) { return array_of(ends(self)); })
      .def("searchable_ends", [](Table self) { return std::make_shared<Ends>(ends(self)); })
      .def("number_at", [](Table self, u64 position) {
        const bool may_stall = self->corpus().may_stall();
        return read_without_gil(may_stall, [=] { return self->number_at(position); });
      });
}

}  // namespace tokenfeed

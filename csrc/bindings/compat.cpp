#include "bindings/bindings.h"
#include "compat/esm_padded.h"
#include "compat/esm_plain.h"
#include "compat/megatron_rows.h"
#include "stream/listed_rows.h"

namespace tokenfeed {
namespace {

std::shared_ptr<RowSource> rows_of_arrays(const Corpus& corpus, const Array<u64>& starts,
                                          const Array<u32>& lengths, bool end_with_target) {
  if (starts.ndim() != 2 || starts.size() != lengths.size()) throw py::value_error("wrong shapes");
  std::vector<Piece> pieces(static_cast<u64>(starts.size()));
  for (u64 i = 0; i < pieces.size(); ++i) pieces[i] = {starts.data()[i], lengths.data()[i]};
  return std::make_shared<ListedRows>(corpus, std::move(pieces), static_cast<u64>(starts.shape(1)),
                                      end_with_target);
}

py::array sequence_lengths(const Corpus& given) {
  auto lengths = read_corpus(given, [](const Corpus& corpus) {
    const Sequences& sequences = sequences_of(corpus);
    auto out = std::make_unique<Memory>(sequences.size() * sizeof(u32));
    sequences.read_lengths(reinterpret_cast<u32*>(out->data()));
    return out;
  });
  return array_of(std::move(lengths), py::dtype::of<u32>());
}

}  // namespace

void bind_compat(py::module_& module) {
  module.def("listed_rows", &rows_of_arrays);

  py::class_<EsmShape>(module, "EsmShape").def(py::init<u64, u64, bool>());
  module.def("esm_plain_rows", &esm_plain_rows);
  py::class_<EsmPaddedRows, RowSource, std::shared_ptr<EsmPaddedRows>>(module, "EsmPaddedRows")
      .def(py::init<Corpus, EsmShape, u64>())
      .def("after_reset", [](std::shared_ptr<EsmPaddedRows> self, u64 batches) {
        return read_without_gil(true, [=] { return self->after_reset(batches); });
      });

  module.def("sequence_lengths", &sequence_lengths);
  py::class_<MegatronShape>(module, "MegatronShape")
      .def(py::init([](u64 first, u64 stop, u64 seq_len, u64 epochs, u64 samples,
                       std::optional<u64> early_samples) {
        return MegatronShape{{first, stop}, seq_len, epochs, samples, early_samples};
      }))
      .def_property_readonly("order_bytes", &MegatronShape::order_bytes);
  py::class_<Memory, std::shared_ptr<Memory>>(module, "Memory", py::buffer_protocol())
      .def_buffer([](Memory& self) {
        return py::buffer_info(reinterpret_cast<const u8*>(self.data()),
                               static_cast<py::ssize_t>(self.size()));
      });
  module.def("build_megatron_order",
             [](const MegatronShape& shape, const Array<u32>& lengths, u32 seed) {
               const std::span all(lengths.data(), static_cast<u64>(lengths.size()));
               std::shared_ptr<Memory> order;
               run_without_gil([&] { order = build_megatron_order(shape, all, seed); });
               return order;
             });
  py::class_<MegatronOrder, std::shared_ptr<MegatronOrder>>(module, "MegatronOrder")
      .def(py::init([](const Corpus& corpus, const MegatronShape& shape, const py::bytes& path,
                       std::shared_ptr<Memory> memory) {
        const Bytes arrays{path, 0, std::move(memory)};
        return read_without_gil(arrays.memory == nullptr, [=] {
          return std::make_shared<MegatronOrder>(corpus, shape, arrays);
        });
      }))
      .def("__len__", &MegatronOrder::size);
  module.def("megatron_rows", [](const std::vector<std::shared_ptr<MegatronOrder>>& sources,
                                 std::vector<double> weights, u64 size, bool exhaustive, u64 first,
                                 bool end_with_target) {
    return megatron_rows({{sources.begin(), sources.end()}, std::move(weights), size, exhaustive},
                         first, end_with_target);
  });
}

}  // namespace tokenfeed

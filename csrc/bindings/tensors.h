#pragma once

#include <memory>

#include "bindings/bindings.h"

namespace tokenfeed {

/// Makes torch's CPU tensors over our memory, without linking to libtorch.
///
/// It calls DLPack's table of C functions, which takes half as long as `torch.from_numpy`. Older
/// versions of torch have no such table, and go through NumPy.
class TensorMaker {
 public:
  /// `torch` is that module.
  explicit TensorMaker(py::handle torch);

  /// A contiguous tensor of one or two dimensions, which keeps `owner` alive.
  py::object make(std::byte* data, const py::dtype& dtype, std::span<const i64> shape,
                  std::shared_ptr<const void> owner) const;

 private:
  struct Table;

  py::object from_numpy_;
  const Table* table_ = nullptr;
};

}  // namespace tokenfeed

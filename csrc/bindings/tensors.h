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
  explicit TensorMaker(py::handle torch) : from_numpy_(torch.attr("from_numpy")) {
    constexpr char kName[] = "dlpack_exchange_api";
    const py::object api =
        py::getattr(torch.attr("Tensor"), "__dlpack_c_exchange_api__", py::none());
    if (!PyCapsule_IsValid(api.ptr(), kName)) return;
    const auto* const table = static_cast<const Table*>(PyCapsule_GetPointer(api.ptr(), kName));
    if (table->version[0] == 1) table_ = table;
  }

  /// A contiguous tensor of one or two dimensions, which keeps `owner` alive.
  py::object make(std::byte* data, const py::dtype& dtype, std::span<const i64> shape,
                  std::shared_ptr<const void> owner) const {
    if (table_ == nullptr) return from_numpy_(py::array(dtype, shape, data, capsule_of(owner)));
    auto* const managed = new ManagedTensor{.data = data,
                                            .dimensions = static_cast<i32>(shape.size()),
                                            .type_code = type_code_of(dtype),
                                            .type_bits = static_cast<u8>(8 * dtype.itemsize()),
                                            .own_shape = {shape.front(), shape.back()},
                                            .own_strides = {shape.size() > 1 ? shape.back() : 1, 1},
                                            .owner = std::move(owner)};
    void* tensor = nullptr;
    if (table_->to_python(managed, &tensor) != 0) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(static_cast<PyObject*>(tensor));
  }

 private:
  /// Up to `byte_offset`, it has the layout of DLPack 1's DLManagedTensorVersioned.
  struct ManagedTensor {
    u32 version[2] = {1, 0};
    void* context = nullptr;
    void (*deleter)(ManagedTensor*) = [](ManagedTensor* self) { delete self; };
    u64 flags = 0;
    void* data;
    i32 device[2] = {1, 0};  ///< The CPU.
    i32 dimensions;
    u8 type_code;
    u8 type_bits;
    u16 type_lanes = 1;
    i64* shape = own_shape;
    i64* strides = own_strides;
    u64 byte_offset = 0;

    i64 own_shape[2];
    i64 own_strides[2];
    std::shared_ptr<const void> owner;
  };

  /// The start of DLPack 1's DLPackExchangeAPI.
  struct Table {
    u32 version[2];
    void* previous_table;
    void* allocator;
    void* from_python;
    int (*to_python)(void* managed_tensor, void** out);
  };

  /// DLPack's code for a field's type, which is a signed integer, a float or a bool.
  static u8 type_code_of(const py::dtype& dtype) {
    return dtype.kind() == 'i' ? 0 : dtype.kind() == 'f' ? 2 : 6;
  }

  py::object from_numpy_;
  const Table* table_ = nullptr;
};

}  // namespace tokenfeed

// Reads the one value of a tensor, as optimizers do for each parameter. The twin of `item` in
// `_engine/storage.py`, except that it leaves the storage detached.
#pragma once

#include "storage.h"

namespace eagerbackend {

// Null if the storage has no values: they were never written, or are lost.
inline const void* current_memory(const Operand& one) {
  if (flag(one.cell, NAME("attached"))) return one.tensor.storage().data();
  const py::object buffer = get(one.cell, NAME("buffer"));
  return buffer.is_none() ? nullptr : PyLong_AsVoidPtr(get(buffer, NAME("address")).ptr());
}

inline py::object number_at(const void* memory, int64_t position, c10::ScalarType dtype) {
  switch (dtype) {
    case c10::kFloat:
      return py::float_(static_cast<const float*>(memory)[position]);
    case c10::kDouble:
      return py::float_(static_cast<const double*>(memory)[position]);
    case c10::kLong:
      return integer(static_cast<const int64_t*>(memory)[position]);
    case c10::kBool:
      return py::bool_(static_cast<const uint8_t*>(memory)[position] != 0);
    default:
      return py::none();
  }
}

// None if Python has to read it.
inline py::object item(py::handle object) {
  const at::Tensor tensor = unpack(object);
  const int64_t position = tensor.storage_offset(), size = tensor.element_size();
  Operands operands;
  if (!flag(package.options, NAME("fast_path")) ||
      !operands.collect(c10::IValue(tensor), py::none()) ||
      !flag(operands.device, NAME("_is_host")) || tensor.numel() != 1 ||
      std::cmp_greater((position + 1) * size, tensor.storage().nbytes())) {
    return py::none();
  }
  PackageLock lock;
  compute(operands.all[0].cell, NAME("read").text);
  const void* memory = current_memory(operands.all[0]);
  py::object value = memory ? number_at(memory, position, tensor.scalar_type()) : py::none();
  if (!value.is_none()) add_to(package.counters, NAME("bytes_to_host"), size);
  return value;
}

}  // namespace eagerbackend

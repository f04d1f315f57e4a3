// The tensors of a call, and whether the call is one that the fast path can take.
#pragma once

#include "package.h"

namespace eagerbackend {

using Arguments = c10::ArrayRef<c10::IValue>;

inline bool is_ordinary(const at::TensorBase& tensor) {
  return tensor.is_cpu() && tensor.layout() == c10::kStrided && !tensor.is_nested() &&
         !tensor.is_quantized() && !tensor._is_zerotensor();
}

inline bool is_number(const at::TensorBase& tensor) {
  return tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

inline bool has_python_dispatch(const at::TensorBase& tensor) {
  return tensor.unsafeGetTensorImpl()->is_python_dispatch();
}

inline bool is_ours(const at::TensorBase& tensor) {
  PyObject* object = tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
  return object != nullptr && package.tensor_type.is(py::type::handle_of(object));
}

template <typename Visit>
void for_each_tensor(Arguments values, const Visit& visit) {
  for (const c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) {
      visit(value.toTensor());
    } else if (value.isList()) {
      for_each_tensor(value.toListRef(), visit);
    }
  }
}

// A plain tensor has neither a `storage` nor a `cell`.
struct Operand {
  at::Tensor tensor;
  py::object storage, cell;
  bool is_written = false;
};

struct Operands {
  c10::SmallVector<Operand, 6> all;
  py::object device;  // theirs, or else the mode's

  // False for other subclasses, unusual tensors and other or mixed devices, which Python sorts out.
  bool collect(Arguments arguments, py::handle default_device) {
    bool usual = std::none_of(arguments.begin(), arguments.end(), [](const c10::IValue& value) {
      return value.isDevice() && !value.toDevice().is_cpu();
    });
    for_each_tensor(arguments, [&](const at::Tensor& tensor) {
      usual = usual && (is_number(tensor) || add(tensor));
    });
    if (!device) device = py::reinterpret_borrow<py::object>(default_device);
    return usual && !device.is_none();
  }

  void mark_written(Arguments values) {
    for_each_tensor(values, [&](const at::Tensor& tensor) {
      for (Operand& one : all) one.is_written = one.is_written || one.tensor.is_same(tensor);
    });
  }

 private:
  bool add(const at::Tensor& tensor) {
    if (!is_ordinary(tensor) || tensor.is_neg() || tensor.is_conj()) return false;
    Operand& operand = all.emplace_back(Operand{tensor, {}, {}});
    if (!has_python_dispatch(tensor)) return true;
    if (!is_ours(tensor)) return false;
    operand.storage = own(THPStorage_Wrap(tensor.storage()));
    PyObject* cell = PyObject_GetAttr(operand.storage.ptr(), NAME("_cell").text);
    if (cell == nullptr) return PyErr_Clear(), false;
    operand.cell = own(cell);
    py::object place = get(operand.cell, NAME("device"));
    if (!device) device = place;
    return device.is(place);
  }
};

}  // namespace eagerbackend

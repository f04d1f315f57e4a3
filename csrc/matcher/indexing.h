// `x[key]` and `x[key] = value`, for keys of integers, slices, None and an ellipsis. Torch makes a
// dispatched call for each part of a key; here the view is made at once.
// Whatever is unusual, and every error, is left to torch.
#pragma once

#include "views.h"

namespace eagerbackend::indexing {

inline binaryfunc torch_get;
inline objobjargproc python_set;

// Undefined unless it is a backend tensor that autograd does not follow.
inline at::Tensor untracked(py::handle object) {
  if (!package.tensor_type.is(py::type::handle_of(object))) return {};
  const at::Tensor& tensor = unpack(object);
  return is_ordinary(tensor) && !is_followed(tensor) ? tensor : at::Tensor();
}

// As in `_frontend/tensor.py`, which takes what is declined here.
inline bool fills_alike(py::handle number, c10::ScalarType dtype) {
  const bool is_wide = dtype == c10::kFloat || dtype == c10::kDouble;
  if (PyFloat_CheckExact(number.ptr())) {
    return is_wide && std::fabs(PyFloat_AS_DOUBLE(number.ptr())) < 1e38;
  }
  int overflowed;
  const bool is_integer = PyLong_CheckExact(number.ptr()) || PyBool_Check(number.ptr());
  const int64_t value = is_integer ? PyLong_AsLongLongAndOverflow(number.ptr(), &overflowed) : -1;
  return is_integer && !overflowed &&
         (is_wide || dtype == c10::kLong || (0 <= value && value < 128));
}

// The result of `attempt`, or null if it declines or torch's C++ objects to it.
inline py::object tried(const auto& attempt) try {
  return is_unobserved() ? attempt() : py::object();
} catch (const c10::Error&) {
  return {};
}

inline PyObject* get_item(PyObject* self, PyObject* key) try {
  py::object result = tried([&] {
    const at::Tensor tensor = untracked(self);
    if (!tensor.defined()) return py::object();
    View view(tensor);
    return view.is_possible() && view.select(key) ? view.make() : py::object();
  });
  return result ? result.release().ptr() : torch_get(self, key);
} catch (py::error_already_set& error) {
  return error.restore(), nullptr;
}

inline py::object assign(const at::Tensor& tensor, const View& view, py::handle value) {
  if (fills_alike(value, tensor.scalar_type())) {
    return get(view.make(), NAME("fill_"))(value);
  }
  const at::Tensor source = untracked(value);
  if (!source.defined() || !view.has_shape_of(source)) return {};
  if (source.dim() > 0 && source.numel() == 1) return {};  // torch makes that a fill
  if (!view.is(source)) return get(view.make(), NAME("copy_"))(value);
  tensor.unsafeGetTensorImpl()->bump_version();  // the last step of `x[key] += y`
  return py::none();
}

// Someone may have patched torch's indexing.
inline bool is_torchs_assignment() {
  const PyTypeObject* base = reinterpret_cast<PyTypeObject*>(package.tensor_type.ptr())->tp_base;
  return base->tp_as_mapping->mp_ass_subscript == base->tp_base->tp_as_mapping->mp_ass_subscript;
}

inline int set_item(PyObject* self, PyObject* key, PyObject* value) try {
  const auto attempt = [&] {
    const at::Tensor tensor = untracked(self);
    if (!tensor.defined()) return py::object();
    View view(tensor);
    return view.is_possible() && view.select(key) ? assign(tensor, view, value) : py::object();
  };
  const bool done = value && is_torchs_assignment() && tried(attempt);
  return done ? 0 : python_set(self, key, value);
} catch (py::error_already_set& error) {
  return error.restore(), -1;
}

inline void take_over(PyTypeObject* type) {
  PyMappingMethods *own = type->tp_as_mapping, *root = type->tp_base->tp_base->tp_as_mapping;
  if (own->mp_subscript == root->mp_subscript)
    torch_get = std::exchange(own->mp_subscript, &get_item);
  python_set = std::exchange(own->mp_ass_subscript, &set_item);
}

}  // namespace eagerbackend::indexing

// `x[key]` and `x[key] = value`, for keys of integers, slices, None and an ellipsis. Torch makes a
// dispatched call for each part of a key; here the view is made in one, below the Python key.
// Whatever is unusual, and every error, is left to torch.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>

#include "operands.h"

namespace eagerbackend::indexing {

inline binaryfunc torch_get;
inline objobjargproc python_set;

// Whether nothing but the backend watches this thread's calls.
inline bool is_unobserved() {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet usual(
      {Key::BackendSelect, Key::ADInplaceOrView, Key::Python, Key::PythonTLSSnapshot});
  const auto keys = c10::impl::tls_local_dispatch_key_set();
  return usual.isSupersetOf(keys.included_) && !keys.excluded_.has(Key::Python) &&
         !at::impl::torch_function_mode_enabled() && flag(package.options, NAME("fast_path")) &&
         only_mode();
}

// Undefined unless it is a backend tensor that autograd does not follow.
inline at::Tensor untracked(py::handle object) {
  if (!package.tensor_type.is(py::type::handle_of(object))) return {};
  const at::Tensor& tensor = unpack(object);
  const bool is_followed = tensor.requires_grad() || tensor._fw_grad(0).defined();
  return is_ordinary(tensor) && !is_followed ? tensor : at::Tensor();
}

class View {
 public:
  // False if the key is of another kind, is invalid, or selects nothing.
  bool select(const at::Tensor& tensor, PyObject* key) {
    // If autograd follows the view later, it replays it on a gradient that starts at offset 0.
    if (!tensor.defined() || tensor.dim() == 0 || tensor.numel() == 0) return false;
    if ((tensor.is_view() ? tensor._base() : tensor).storage_offset() != 0) return false;
    source_ = &tensor;
    offset_ = tensor.storage_offset();
    const auto parts = PyTuple_CheckExact(key)
                           ? std::span(PySequence_Fast_ITEMS(key), PyTuple_GET_SIZE(key))
                           : std::span(&key, 1);
    const auto count = [&](PyObject* part) { return std::count(parts.begin(), parts.end(), part); };
    const int64_t unnamed = tensor.dim() - std::ssize(parts) + count(Py_None) + count(Py_Ellipsis);
    if (unnamed < 0 || count(Py_Ellipsis) > 1) return false;
    for (PyObject* part : parts) {
      if (!apply(part, unnamed)) return false;
    }
    keep(tensor.dim() - dim_);
    return true;
  }

  bool has_shape_of(const at::Tensor& other) const { return other.sizes().equals(sizes_); }

  bool is(const at::Tensor& other) const {
    return has_shape_of(other) && other.strides().equals(strides_) &&
           other.storage_offset() == offset_ && other.dtype() == source_->dtype() &&
           other.storage().is_alias_of(source_->storage());
  }

  py::object make() const {
    c10::impl::ExcludeDispatchKeyGuard below(c10::python_ks);
    c10::impl::IncludeDispatchKeyGuard viewing(keys_for_views_of(*source_));
    return make_ours(source_->as_strided(sizes_, strides_, offset_));
  }

 private:
  bool apply(PyObject* part, int64_t unnamed) {
    if (PySlice_Check(part)) return slice(part);
    if (PyLong_CheckExact(part)) return pick(part);
    if (part == Py_Ellipsis) return keep(unnamed), true;
    if (part != Py_None) return false;
    return add(1, dim_ < source_->dim() ? size() * stride() : 1), true;
  }

  bool slice(PyObject* part) {
    const auto* bounds = reinterpret_cast<PySliceObject*>(part);
    for (PyObject* bound : {bounds->start, bounds->stop, bounds->step}) {
      if (bound != Py_None && !PyLong_CheckExact(bound)) return false;
    }
    Py_ssize_t start, stop, step;
    if (PySlice_Unpack(part, &start, &stop, &step) < 0) return PyErr_Clear(), false;
    if (step < 0 || step > size()) return false;
    const int64_t length = PySlice_AdjustIndices(size(), &start, &stop, step);
    offset_ += start * stride();
    add(length, step * stride());
    ++dim_;
    return length > 0;
  }

  bool pick(PyObject* part) {
    int overflowed;
    const int64_t position = PyLong_AsLongLongAndOverflow(part, &overflowed);
    if (overflowed || position < -size() || position >= size()) return false;
    offset_ += (position < 0 ? position + size() : position) * stride();
    ++dim_;
    return true;
  }

  void keep(int64_t dims) {
    for (; dims > 0; --dims, ++dim_) add(size(), stride());
  }

  void add(int64_t size, int64_t stride) { sizes_.push_back(size), strides_.push_back(stride); }
  int64_t size() const { return source_->sizes()[dim_]; }
  int64_t stride() const { return source_->strides()[dim_]; }

  const at::Tensor* source_;
  c10::SmallVector<int64_t, 6> sizes_, strides_;
  int64_t dim_ = 0, offset_;
};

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
    View view;
    return view.select(tensor, key) ? view.make() : py::object();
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
  const bool done = value && is_torchs_assignment() && tried([&] {
                      const at::Tensor tensor = untracked(self);
                      View view;
                      return view.select(tensor, key) ? assign(tensor, view, value) : py::object();
                    });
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

// What the matcher uses of torch's Python side and of the package. Everything here needs the GIL.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/FunctionRef.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>

#include "../shared/tables.h"

// From libtorch_python, whose own headers would double the time of the build.
PyObject* THPVariable_Wrap(const at::TensorBase& tensor);
PyObject* THPVariable_Wrap(const at::TensorBase& tensor, PyTypeObject* type);
c10::impl::PyInterpreter* getPyInterpreter();
namespace torch::jit {
c10::IValue toIValue(pybind11::handle object, const c10::TypePtr& type,
                     std::optional<int32_t> size);
}

namespace eagerbackend {

inline c10::ScalarType dtype_of(py::handle dtype) {
  return reinterpret_cast<THPDtype*>(dtype.ptr())->scalar_type;
}

// Set once by `connect`, and never released: ops may still arrive while Python shuts down.
struct Package {
  py::handle tensor_type, mode_type, binding_type, slot_type, options, counters, native_is_fast;
  py::handle flush, enforce_budgets, wrap, count_fallback, wait_for_turn, cuda_key;
  py::handle listeners, new_span, has_room, deferred;
  int64_t snapshot_bytes, small_bytes, fewest_true, sparsest, sample_side;
  c10::DispatchKeySet native_included, native_excluded, excluded_but_python;
  const int* lock_depth;
};
inline Package package;

// As in `_frontend/named.py`. Until devices are registered, it describes the CPU.
inline struct {
  c10::DeviceType type = c10::kCPU;
  c10::DispatchKey key = c10::DispatchKey::CPU;
  py::handle devices, thread;
  int64_t large_elements = 0;
} named;

// Python may be halfway through a change while it holds its lock.
inline bool may_act() {
  return *package.lock_depth == 0 && flag(package.options, NAME("fast_path"));
}

// As in `_core/timeline.py`.
inline bool is_watched() { return PyList_GET_SIZE(package.listeners.ptr()) > 0; }

inline bool in_a_span(c10::function_ref<bool()> work) {
  const py::object span = package.new_span();
  span.attr("__enter__")();
  bool result;
  try {
    result = work();
  } catch (...) {
    span.attr("__exit__")();
    throw;
  }
  return span.attr("__exit__")(), result;
}

inline py::handle counter(Name& name) { return PyDict_GetItem(package.counters.ptr(), name.text); }

// The state that `__torch_dispatch__` runs in, which the package's functions are written for.
class InsideDispatch {
  using Modes = c10::impl::TorchDispatchModeTLS;

 public:
  InsideDispatch() : mode_(Modes::stack_len() > 0 ? Modes::pop_stack() : nullptr) {}
  InsideDispatch(const InsideDispatch&) = delete;
  ~InsideDispatch() {
    if (mode_) Modes::push_non_infra_mode_onto_stack(std::move(mode_));
  }

 private:
  c10::impl::ExcludeDispatchKeyGuard keys_{package.excluded_but_python};
  std::shared_ptr<c10::impl::PyObject_TorchDispatchMode> mode_;
};

// Our mode, None if there is no mode, and null if another mode is involved.
inline py::handle only_mode() {
  using Modes = c10::impl::TorchDispatchModeTLS;
  const int64_t depth = Modes::stack_len();
  if (depth == 0) return Py_None;
  py::handle mode = Modes::get_stack_at(0)->ptr(getPyInterpreter());
  return depth == 1 && package.mode_type.is(py::type::handle_of(mode)) ? mode : py::handle();
}

inline const at::Tensor& unpack(py::handle tensor) {
  struct Object {
    PyObject_HEAD at::Tensor tensor;
  };
  return reinterpret_cast<Object*>(tensor.ptr())->tensor;
}

}  // namespace eagerbackend

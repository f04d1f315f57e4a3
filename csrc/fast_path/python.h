// What the module uses of Python and of the package. Everything here needs the GIL.
//
// The GIL is also the module's lock: no Python code runs while the queue or a cell is half changed.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/FunctionRef.h>
#include <pybind11/pybind11.h>
#include <structmember.h>
#include <torch/csrc/Dtype.h>

#include <span>
#include <utility>

// From libtorch_python, whose own headers would double the time of the build.
PyObject* THPVariable_Wrap(const at::TensorBase& tensor);
PyObject* THPVariable_Wrap(const at::TensorBase& tensor, PyTypeObject* type);
c10::impl::PyInterpreter* getPyInterpreter();
namespace torch::jit {
c10::IValue toIValue(pybind11::handle object, const c10::TypePtr& type,
                     std::optional<int32_t> size);
}

namespace eagerbackend {

namespace py = pybind11;
using Words = c10::SmallVector<int64_t, 64>;

class Gil {
 public:
  Gil() : state_(PyGILState_Ensure()) {}
  Gil(const Gil&) = delete;
  ~Gil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

inline void release_anywhere(void* object) {
  if (object == nullptr || !Py_IsInitialized()) return;
  Gil gil;
  Py_DECREF(static_cast<PyObject*>(object));
}

inline py::object own(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline py::object borrow(py::handle object) { return py::reinterpret_borrow<py::object>(object); }

// An attribute's name, made once for each place that uses it. If the attribute is one of a class's
// `__slots__`, it remembers where that lies in an instance.
class Name {
 public:
  explicit Name(const char* name) : text(PyUnicode_InternFromString(name)) {}

  PyObject* slot_in(py::handle object) {
    if (Py_TYPE(object.ptr()) != type_) {
      type_ = Py_TYPE(object.ptr());
      Py_INCREF(type_);
      PyObject* found = _PyType_Lookup(type_, text);
      const bool is_member = found != nullptr && Py_IS_TYPE(found, &PyMemberDescr_Type);
      const auto* member = is_member ? ((PyMemberDescrObject*)found)->d_member : nullptr;
      offset_ = is_member && member->type == T_OBJECT_EX ? member->offset : 0;
    }
    return offset_ ? *(PyObject**)((char*)object.ptr() + offset_) : nullptr;
  }

  PyObject* const text;

 private:
  PyTypeObject* type_ = nullptr;
  Py_ssize_t offset_ = 0;
};
#define NAME(text)          \
  ([]() -> Name& {          \
    static Name name(text); \
    return name;            \
  }())

inline py::object get(py::handle object, Name& name) {
  PyObject* value = name.slot_in(object);
  return own(value ? Py_NewRef(value) : PyObject_GetAttr(object.ptr(), name.text));
}

inline bool flag(py::handle object, Name& name) { return get(object, name).ptr() == Py_True; }

inline int64_t integer(py::handle value) {
  const int64_t result = PyLong_AsLongLong(value.ptr());
  if (result == -1 && PyErr_Occurred()) throw py::error_already_set();
  return result;
}

// None becomes -1.
inline std::vector<int64_t> integers(py::handle sequence) {
  std::vector<int64_t> values;
  for (py::handle item : sequence) values.push_back(item.is_none() ? -1 : integer(item));
  return values;
}

inline py::tuple tuple_of(const auto& items, const auto& convert) {
  py::tuple result(std::size(items));
  size_t i = 0;
  for (const auto& item : items) result[i++] = convert(item);
  return result;
}

inline c10::ScalarType dtype_of(py::handle dtype) {
  return reinterpret_cast<THPDtype*>(dtype.ptr())->scalar_type;
}

inline void count_in(py::handle dict, py::handle key, int64_t amount) {
  PyObject* before = PyDict_GetItem(dict.ptr(), key.ptr());
  const py::object after = own(PyLong_FromLongLong((before ? integer(before) : 0) + amount));
  PyDict_SetItem(dict.ptr(), key.ptr(), after.ptr());
}

// Reading a table makes Python objects, and a collection would run finalizers.
class WithoutCollection {
 public:
  WithoutCollection() : was_on_(PyGC_Disable()) {}
  WithoutCollection(const WithoutCollection&) = delete;
  ~WithoutCollection() {
    if (was_on_) PyGC_Enable();
  }

 private:
  bool was_on_;
};

// The C++ form of one of Python's tables. It is read once, and lives in an attribute of the table.
template <typename Native>
Native& native_form(py::handle table, Name& attribute) {
  py::object capsule = get(table, attribute);
  if (capsule.is_none()) {
    WithoutCollection quiet;
    capsule = own(PyCapsule_New(new Native(table), nullptr, [](PyObject* dying) {
      delete static_cast<Native*>(PyCapsule_GetPointer(dying, nullptr));
    }));
    py::setattr(table, attribute.text, capsule);
  }
  return *static_cast<Native*>(PyCapsule_GetPointer(capsule.ptr(), nullptr));
}

// Set once by `connect`, and never released: ops may still arrive while Python shuts down.
struct Package {
  py::handle tensor_type, mode_type, binding_type, slot_type, options, counters, native_is_fast;
  py::handle flush, enforce_budgets, wrap, count_fallback, wait_for_turn, take_cell;
  py::handle listeners, new_span, has_room;
  int64_t snapshot_bytes, segment_ops, total_ops, segments, head_start_ops, dead_bytes;
  int64_t fewest_true, sparsest, sample_side, tile_bytes, kept_bytes, share_of_a_limit;
  c10::DispatchKeySet native_included, native_excluded, excluded_but_python;
  const int* lock_depth;
};
inline Package package;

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

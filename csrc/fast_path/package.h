// What the fast path uses of the Python package. All state stays in the package's own objects, so
// either path can take any call. Everything here needs the GIL.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <pybind11/pybind11.h>
#include <structmember.h>

#include <span>
#include <utility>

// From libtorch_python, whose own headers would double the time of the build.
PyObject* THPVariable_Wrap(const at::TensorBase& tensor);
PyObject* THPVariable_Wrap(const at::TensorBase& tensor, PyTypeObject* type);
PyObject* THPStorage_Wrap(c10::Storage storage);
c10::impl::PyInterpreter* getPyInterpreter();

namespace eagerbackend {

namespace py = pybind11;

inline py::object own(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// An attribute's name, made once for each place that uses it. If the attribute is one of a class's
// `__slots__`, it remembers where that lies in an instance.
struct Name {
  explicit Name(const char* name) : text(PyUnicode_InternFromString(name)) {}

  PyObject** slot_in(py::handle object) {
    if (Py_TYPE(object.ptr()) != type_) {
      type_ = Py_TYPE(object.ptr());
      Py_INCREF(type_);
      PyObject* found = _PyType_Lookup(type_, text);
      const bool is_member = found != nullptr && Py_IS_TYPE(found, &PyMemberDescr_Type);
      const auto* member = is_member ? ((PyMemberDescrObject*)found)->d_member : nullptr;
      offset_ = is_member && member->type == T_OBJECT_EX ? member->offset : 0;
    }
    return offset_ ? (PyObject**)((char*)object.ptr() + offset_) : nullptr;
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
  PyObject** slot = name.slot_in(object);
  return own(slot && *slot ? Py_NewRef(*slot) : PyObject_GetAttr(object.ptr(), name.text));
}

inline void set(py::handle object, Name& name, py::handle value) {
  if (PyObject** slot = name.slot_in(object)) {
    PyObject* before = std::exchange(*slot, Py_NewRef(value.ptr()));
    Py_XDECREF(before);
  } else if (PyObject_SetAttr(object.ptr(), name.text, value.ptr()) < 0) {
    throw py::error_already_set();
  }
}

inline bool flag(py::handle object, Name& name) {
  return PyObject_IsTrue(get(object, name).ptr()) > 0;
}

inline py::object integer(int64_t value) { return own(PyLong_FromLongLong(value)); }

inline int64_t integer(py::handle value) {
  const int64_t result = PyLong_AsLongLong(value.ptr());
  if (result == -1 && PyErr_Occurred()) throw py::error_already_set();
  return result;
}

template <typename... Handles>
py::object call(py::handle function, const Handles&... arguments) {
  PyObject* stack[] = {nullptr, py::handle(arguments).ptr()...};
  const size_t count = sizeof...(arguments) | PY_VECTORCALL_ARGUMENTS_OFFSET;
  return own(PyObject_Vectorcall(function.ptr(), stack + 1, count, nullptr));
}

inline void append(py::handle list, py::handle item) {
  if (PyList_Append(list.ptr(), item.ptr()) < 0) throw py::error_already_set();
}

// A list of `item(0)`, `item(1)`, and so on.
inline py::object list_of(size_t count, const auto& item) {
  py::object list = own(PyList_New(count));
  for (size_t i = 0; i < count; ++i) PyList_SET_ITEM(list.ptr(), i, item(i).release().ptr());
  return list;
}

inline std::vector<int64_t> integers(py::handle sequence) {
  std::vector<int64_t> values;
  for (py::handle item : sequence) values.push_back(item.is_none() ? -1 : integer(item));
  return values;
}

// Borrowed from a list or a tuple, which must not change meanwhile.
inline std::span<PyObject*> items(py::handle sequence) {
  return {PySequence_Fast_ITEMS(sequence.ptr()), size_t(PySequence_Fast_GET_SIZE(sequence.ptr()))};
}

inline void add_to(py::handle object, Name& name, int64_t amount) {
  set(object, name, integer(integer(get(object, name)) + amount));
}

inline void count_in(py::handle dict, py::handle key) {
  PyObject* before = PyDict_GetItem(dict.ptr(), key.ptr());
  dict[key] = integer((before ? integer(before) : 0) + 1);
}

// An instance of a class with slots, whose `__init__` has not run.
inline py::object blank(py::handle type) {
  return own(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type.ptr()), 0));
}

// Set once by `connect`, and never released: ops may still arrive while Python shuts down.
struct Package {
  py::handle tensor_type, mode_type, cell_type, segment_type, buffer_type, adopted_buffer_type;
  py::handle no_kernel;
  py::handle options, counters, queue, acquire, release;
  py::handle prepare, submit, enforce_budgets, flush, attach, swap_memory, wrap, count_fallback;
  py::handle flush_now, wait_for_turn;
  int64_t segment_ops, total_ops, dead_bytes, small_bytes;
  c10::DispatchKeySet native_included, native_excluded, excluded_but_python;
  void (*parallel)(void (*)(void*), void*, unsigned, unsigned);  // of torch's OpenMP, or null
  int (*thread_number)();
};
inline Package package;

class PackageLock {
 public:
  PackageLock() { call(package.acquire); }
  PackageLock(const PackageLock&) = delete;
  ~PackageLock() { Py_XDECREF(PyObject_CallNoArgs(package.release.ptr())); }
};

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

// The mode's device, None if there is no mode, and null if another mode is involved.
inline py::object mode_device() {
  using Modes = c10::impl::TorchDispatchModeTLS;
  if (Modes::stack_len() == 0) return py::none();
  py::handle mode = Modes::get_stack_at(0)->ptr(getPyInterpreter());
  if (Modes::stack_len() > 1 || !package.mode_type.is(py::type::handle_of(mode))) return {};
  return get(mode, NAME("device"));
}

inline at::Tensor unpack(py::handle tensor) {
  auto* impl = reinterpret_cast<c10::TensorImpl*>(integer(get(tensor, NAME("_cdata"))));
  return at::Tensor(
      c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(impl));
}

// Gives a tensor that Python has not seen yet the backend's class.
inline py::object make_ours(const at::TensorBase& tensor) {
  tensor.unsafeGetTensorImpl()->set_python_dispatch(true);
  return own(THPVariable_Wrap(tensor, reinterpret_cast<PyTypeObject*>(package.tensor_type.ptr())));
}

}  // namespace eagerbackend

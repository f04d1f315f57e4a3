// What the runtime and the matcher use of Python. Everything here needs the GIL.
//
// The GIL is also their lock: no Python code runs while the queue or a cell is half changed.
#pragma once

#include <pybind11/pybind11.h>
#include <structmember.h>

#include "interface.h"

namespace eagerbackend {

namespace py = pybind11;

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

inline Device* device_of(py::handle device) {
  if (device.is_none()) return nullptr;
  return static_cast<Device*>(PyCapsule_GetPointer(get(device, NAME("_capsule")).ptr(), nullptr));
}

// The cell in a storage's attribute, or null.
inline Cell* cell_attribute(PyObject* storage) {
  const auto found =
      py::reinterpret_steal<py::object>(PyObject_GetAttr(storage, NAME("_cell").text));
  if (!found) return PyErr_Clear(), nullptr;
  return static_cast<Cell*>(PyCapsule_GetPointer(found.ptr(), nullptr));
}

}  // namespace eagerbackend

// The most frequent methods of a backend tensor: arithmetic operators and reads. Torch's way to an
// operator parses arguments and lets go of the GIL, which the module would then take back.
// Whatever is unusual goes to the method that Python would have found.
#pragma once

#include <ATen/ScalarOps.h>

#include "dispatch.h"
#include "indexing.h"

namespace torch {
void translate_exception_to_python(const std::exception_ptr& error);
}

namespace eagerbackend::methods {

struct Method {
  const char* name;
  const char* op = nullptr;  // of an operator
  bool is_reflected = false;
  PyObject *text, *original, *torchs;
  std::optional<c10::OperatorHandle> handle;
  PyMethodDef definition;
};

inline Method all[] = {{"__add__", "aten::add"},
                       {"__radd__", "aten::add", true},
                       {"__mul__", "aten::mul"},
                       {"__rmul__", "aten::mul", true},
                       {"__sub__", "aten::sub"},
                       {"__truediv__", "aten::div"},
                       {"item"},
                       {"tolist"},
                       {"__bool__"},
                       {"__int__"},
                       {"__float__"}};

inline PyTypeObject* tensor_type() { return (PyTypeObject*)package.tensor_type.ptr(); }

// Undefined for anything that is left to torch.
inline at::Tensor as_operand(PyObject* object) {
  if (Py_TYPE(object) == tensor_type()) {
    const at::Tensor& tensor = unpack(object);
    return is_ordinary(tensor) && !tensor.is_complex() ? tensor : at::Tensor();
  }
  int overflowed = 0;
  if (!PyFloat_CheckExact(object) && !PyLong_CheckExact(object)) return {};
  const c10::Scalar number =
      PyFloat_CheckExact(object)
          ? c10::Scalar(PyFloat_AS_DOUBLE(object))
          : c10::Scalar(int64_t{PyLong_AsLongLongAndOverflow(object, &overflowed)});
  if (overflowed) return {};
  at::Tensor wrapped = at::detail::scalar_tensor_static(number, number.type(), c10::kCPU);
  return wrapped.unsafeGetTensorImpl()->set_wrapped_number(true), wrapped;
}

inline bool is_followed(const at::Tensor& tensor) {
  if (tensor.unsafeGetTensorImpl()->autograd_meta() == nullptr) return false;
  return (c10::GradMode::is_enabled() && tensor.requires_grad()) || tensor._fw_grad(0).defined();
}

inline py::object compute(const c10::OperatorHandle& op, PyObject* self, PyObject* other) {
  at::Tensor left = as_operand(self), right = as_operand(other);
  if (!left.defined() || !right.defined()) return {};
  const bool concerns_others = is_followed(left) || is_followed(right) || at::hasCallbacks();
  Stack stack;
  stack.reserve(3);
  stack.emplace_back(std::move(left)), stack.emplace_back(std::move(right));
  if (op.schema().arguments().size() > 2) stack.emplace_back(1);  // alpha
  if (concerns_others || !routes.count(&op.schema()) ||
      !Call(op, c10::DispatchKeySet(c10::DispatchKey::CPU), &stack).take()) {
    op.callBoxed(&stack);
  }
  return own(THPVariable_Wrap(stack[0].toTensor()));
}

inline py::object apply(const Method& method, PyObject* self, PyObject* other) {
  PyTypeObject* base = tensor_type()->tp_base;
  if (method.is_reflected && Py_TYPE(other) == base) {  // Python asks a subclass first
    return own(PyObject_CallMethodOneArg(other, (&method - 1)->text, self));
  }
  PyObject* current = _PyType_Lookup(base, method.text);  // someone may have patched it
  if (current == method.torchs && indexing::is_unobserved()) {
    if (py::object result = compute(*method.handle, self, other)) return result;
  }
  return own(PyObject_CallFunctionObjArgs(current, self, other, nullptr));
}

inline py::object read(const Method& method, PyObject* self) {
  if (Py_TYPE(self) == tensor_type() && indexing::is_unobserved()) {
    if (const at::Tensor plain = peek(unpack(self)); plain.defined()) {
      c10::impl::ForceDispatchKeyGuard native(package.native_included, package.native_excluded);
      return own(PyObject_CallOneArg(method.torchs, own(THPVariable_Wrap(plain)).ptr()));
    }
  }
  return own(PyObject_CallOneArg(method.original, self));
}

template <size_t kNumber>
PyObject* call(PyObject* self, PyObject* other) try {
  const Method& method = all[kNumber];
  return (method.op ? apply(method, self, other) : read(method, self)).release().ptr();
} catch (...) {
  return torch::translate_exception_to_python(std::current_exception()), nullptr;
}

inline void install(Method& method, PyCFunction function) {
  method.text = PyUnicode_InternFromString(method.name);
  method.original = Py_NewRef(_PyType_Lookup(tensor_type(), method.text));
  method.torchs = Py_NewRef(_PyType_Lookup(tensor_type()->tp_base->tp_base, method.text));
  if (method.op)
    method.handle = c10::Dispatcher::singleton().findSchemaOrThrow(method.op, "Tensor");
  method.definition = {method.name, function, method.op ? METH_O : METH_NOARGS, nullptr};
  py::setattr(package.tensor_type, method.text,
              own(PyDescr_NewMethod(tensor_type(), &method.definition)));
}

inline void take_over() {
  []<size_t... kNumber>(std::index_sequence<kNumber...>) {
    (install(all[kNumber], &call<kNumber>), ...);
  }(std::make_index_sequence<std::size(all)>());
}

}  // namespace eagerbackend::methods

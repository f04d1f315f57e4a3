// The most frequent methods of a backend tensor: arithmetic and reads. Torch's way to an op
// parses arguments and lets go of the GIL, which the matcher would then take back.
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
  const char *op = nullptr, *overload = "Tensor";  // unless it is a read
  PyObject *text, *original, *torchs;
  std::optional<c10::OperatorHandle> handle;
  PyMethodDef definition;
};

// A reflected operator follows its plain one.
// clang-format off
inline Method all[] = {
    {"__add__", "add"}, {"__radd__", "add"}, {"__mul__", "mul"}, {"__rmul__", "mul"},
    {"__sub__", "sub"}, {"__truediv__", "div"}, {"sqrt", "sqrt", ""},
    {"__iadd__", "add_"}, {"add_", "add_"}, {"mul_", "mul_"}, {"lerp_", "lerp_", "Scalar"},
    {"addcmul_", "addcmul_", ""}, {"addcdiv_", "addcdiv_", ""},
    {"item"}, {"tolist"}, {"__bool__"}, {"__int__"}, {"__float__"}};
// clang-format on

inline PyTypeObject* tensor_type() { return (PyTypeObject*)package.tensor_type.ptr(); }

// None for anything that is left to torch. Only the arithmetic of two operands wraps a number.
inline c10::IValue as_argument(PyObject* object, const c10::Argument& formal) {
  const bool is_tensor = formal.type()->kind() == c10::TypeKind::TensorType;
  if (Py_TYPE(object) == tensor_type()) {
    const at::Tensor& tensor = unpack(object);
    return is_tensor && is_ordinary(tensor) && !tensor.is_complex() ? tensor : c10::IValue();
  }
  int overflowed = 0;
  if (!PyFloat_CheckExact(object) && !PyLong_CheckExact(object)) return {};
  const c10::Scalar number =
      PyFloat_CheckExact(object)
          ? c10::Scalar(PyFloat_AS_DOUBLE(object))
          : c10::Scalar(int64_t{PyLong_AsLongLongAndOverflow(object, &overflowed)});
  if (overflowed || (is_tensor && formal.name() != "other")) return {};
  if (!is_tensor) return number;
  at::Tensor wrapped = at::detail::scalar_tensor_static(number, number.type(), c10::kCPU);
  return wrapped.unsafeGetTensorImpl()->set_wrapped_number(true), wrapped;
}

inline bool is_followed(const at::Tensor& tensor) {
  if (tensor.unsafeGetTensorImpl()->autograd_meta() == nullptr) return false;
  return (c10::GradMode::is_enabled() && tensor.requires_grad()) || tensor._fw_grad(0).defined();
}

// The `keyword` names the last of `given`.
inline py::object compute(const c10::OperatorHandle& op, std::span<PyObject*> given,
                          PyObject* keyword) {
  const std::vector<c10::Argument>& formals = op.schema().arguments();
  const size_t positional = formals.size() - formals.back().kwarg_only();
  if (given.size() != positional + (keyword != nullptr) || given.size() > formals.size()) return {};
  if (keyword && PyUnicode_CompareWithASCIIString(keyword, formals.back().name().c_str()))
    return {};
  bool concerns_others = at::hasCallbacks() || !routes.count(&op.schema());
  Stack stack;
  stack.reserve(formals.size());
  for (PyObject* object : given) {
    const c10::IValue& value = stack.emplace_back(as_argument(object, formals[stack.size()]));
    if (value.isNone()) return {};
    concerns_others = concerns_others || (value.isTensor() && is_followed(value.toTensor()));
  }
  if (stack.size() < formals.size()) stack.push_back(*formals.back().default_value());
  if (concerns_others || !Call(op, c10::DispatchKeySet(c10::DispatchKey::CPU), &stack).take()) {
    op.callBoxed(&stack);
  } else if (formals[0].alias_info() &&
             !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::ADInplaceOrView)) {
    stack[0].toTensor().unsafeGetTensorImpl()->bump_version();
  }
  return own(THPVariable_Wrap(stack[0].toTensor()));
}

inline py::object read(const Method& method, PyObject* self) {
  const at::Tensor plain = peek(unpack(self));
  if (!plain.defined()) return {};
  c10::impl::ForceDispatchKeyGuard native(package.native_included, package.native_excluded);
  return own(PyObject_CallOneArg(method.torchs, own(THPVariable_Wrap(plain)).ptr()));
}

template <size_t kNumber>
PyObject* call(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* keywords) try {
  const Method& method = all[kNumber];
  const Py_ssize_t named = keywords ? PyTuple_GET_SIZE(keywords) : 0;
  SmallVector<PyObject*, 8> given;
  given.push_back(self), given.append({args, args + count + named});
  PyTypeObject* base = tensor_type()->tp_base;
  if (std::string_view(method.name).starts_with("__r") && count == 1 && Py_TYPE(*args) == base) {
    return PyObject_CallMethodOneArg(*args, (&method - 1)->text,
                                     self);  // Python asks a subclass first
  }
  PyObject* other = method.op ? _PyType_Lookup(base, method.text) : method.original;
  py::object result;
  if (Py_TYPE(self) == tensor_type() && named <= 1 && indexing::is_unobserved()) {
    if (other == method.torchs && method.op) {  // or someone has patched it
      result = compute(*method.handle, given, named ? PyTuple_GET_ITEM(keywords, 0) : nullptr);
    } else if (!method.op && given.size() == 1) {
      result = read(method, self);
    }
  }
  return result ? result.release().ptr()
                : PyObject_Vectorcall(other, given.data(), count + 1, keywords);
} catch (...) {
  return torch::translate_exception_to_python(std::current_exception()), nullptr;
}

inline void install(Method& method, decltype(&call<0>) function) {
  method.text = PyUnicode_InternFromString(method.name);
  method.original = Py_NewRef(_PyType_Lookup(tensor_type(), method.text));
  method.torchs = Py_NewRef(_PyType_Lookup(tensor_type()->tp_base->tp_base, method.text));
  if (method.op) {
    const std::string name = std::string("aten::") + method.op;
    method.handle = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), method.overload);
  }
  method.definition = {method.name, (PyCFunction)function, METH_FASTCALL | METH_KEYWORDS};
  py::setattr(package.tensor_type, method.text,
              own(PyDescr_NewMethod(tensor_type(), &method.definition)));
}

inline void take_over() {
  []<size_t... kNumber>(std::index_sequence<kNumber...>) {
    (install(all[kNumber], &call<kNumber>), ...);
  }(std::make_index_sequence<std::size(all)>());
}

}  // namespace eagerbackend::methods

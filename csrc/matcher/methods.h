// The most frequent methods of a backend tensor: arithmetic, views and reads. Torch's way to an op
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

struct Method;
using Given = std::span<PyObject*>;  // `self` first

// Each gives null for a call that it leaves to torch. A `keyword` names the last of `given`.
using Taker = py::object(const Method& method, Given given, PyObject* keyword);
inline Taker compute, read, convert;
template <bool (View::*kFind)(View::Integers), bool kTakesList = false>
py::object view(const Method& method, Given given, PyObject* keyword);

struct Method {
  const char* name;
  Taker* take;
  const char *op = nullptr, *overload = "Tensor";  // that it computes
  PyObject *text, *original, *torchs;
  std::optional<c10::OperatorHandle> handle;
  PyMethodDef definition;
};

// A reflected operator follows its plain one.
// clang-format off
inline Method all[] = {
    {"__add__", compute, "add"}, {"__radd__", compute, "add"},
    {"__mul__", compute, "mul"}, {"__rmul__", compute, "mul"},
    {"__sub__", compute, "sub"}, {"__truediv__", compute, "div"}, {"sqrt", compute, "sqrt", ""},
    {"pow", compute, "pow", "Tensor_Scalar"},
    {"__iadd__", compute, "add_"}, {"add_", compute, "add_"}, {"mul_", compute, "mul_"},
    {"lerp_", compute, "lerp_", "Scalar"},
    {"addcmul_", compute, "addcmul_", ""}, {"addcdiv_", compute, "addcdiv_", ""},
    {"view", view<&View::reshape, true>}, {"reshape", view<&View::reshape, true>},
    {"permute", view<&View::permute, true>}, {"transpose", view<&View::transpose>},
    {"t", view<&View::t>}, {"unsqueeze", view<&View::unsqueeze>},
    {"squeeze", view<&View::squeeze>}, {"flatten", view<&View::flatten>}, {"to", convert},
    {"item", read}, {"tolist", read}, {"__bool__", read}, {"__int__", read}, {"__float__", read}};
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

inline py::object compute(const Method& method, Given given, PyObject* keyword) {
  const c10::OperatorHandle& op = *method.handle;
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

template <bool (View::*kFind)(View::Integers), bool kTakesList>
py::object view(const Method&, Given given, PyObject* keyword) {
  const at::Tensor& tensor = unpack(given[0]);
  if (keyword || at::hasCallbacks() || !is_ordinary(tensor) || is_followed(tensor)) return {};
  Given items = given.subspan(1);
  if (PyObject* list = kTakesList && items.size() == 1 ? items[0] : nullptr) {
    if (PyTuple_Check(list) || PyList_CheckExact(list))  // a `torch.Size` is a tuple
      items = Given(PySequence_Fast_ITEMS(list), PySequence_Fast_GET_SIZE(list));
  }
  at::DimVector numbers;
  for (PyObject* item : items) {
    int overflowed = !PyLong_CheckExact(item);
    if (!overflowed) numbers.push_back(PyLong_AsLongLongAndOverflow(item, &overflowed));
    if (overflowed) return {};
  }
  View found(tensor);
  return found.is_possible() && (found.*kFind)(numbers) ? found.make() : py::object();
}

// Libraries ask for the dtype that a tensor already has, several times in each layer.
inline py::object convert(const Method&, Given given, PyObject* keyword) {
  if (given.size() != 2 || !THPDtype_Check(given[1]) || at::hasCallbacks()) return {};
  if (keyword && PyUnicode_CompareWithASCIIString(keyword, "dtype")) return {};
  return unpack(given[0]).scalar_type() == dtype_of(given[1]) ? borrow(given[0]) : py::object();
}

inline py::object read(const Method& method, Given given, PyObject*) {
  const at::Tensor plain = given.size() == 1 ? peek(unpack(given[0])) : at::Tensor();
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
  if (count == 1 && Py_TYPE(*args) == base && std::string_view(method.name).starts_with("__r")) {
    return PyObject_CallMethodOneArg(*args, (&method - 1)->text,
                                     self);  // Python asks a subclass first
  }
  PyObject* other = method.take == read ? method.original : _PyType_Lookup(base, method.text);
  const bool is_patched = method.take != read && other != method.torchs;
  py::object result;
  if (Py_TYPE(self) == tensor_type() && named <= 1 && !is_patched && is_unobserved())
    result = method.take(method, given, named ? PyTuple_GET_ITEM(keywords, 0) : nullptr);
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

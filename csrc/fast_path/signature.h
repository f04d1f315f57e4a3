// A key for all that decides a call's binding. It may be finer than Python's key, never coarser.
#pragma once

#include <c10/core/DefaultDtype.h>

#include "key.h"
#include "operands.h"

namespace eagerbackend {

// For an argument that can be a run-time scalar, the values that are constants instead.
using Constants = std::optional<std::vector<double>>;

// A Python number, as dispatch would hand it to Python. None if `value` is not one.
inline c10::IValue as_number(const c10::IValue& value) {
  if (value.isInt() || value.isDouble() || value.isBool()) return value;
  if (!value.isTensor() || !value.toTensor().defined() || !is_number(value.toTensor())) return {};
  const void* data = value.toTensor().const_data_ptr();
  switch (value.toTensor().scalar_type()) {
    case c10::kLong:
      return *static_cast<const int64_t*>(data);
    case c10::kDouble:
      return *static_cast<const double*>(data);
    case c10::kBool:
      return *static_cast<const bool*>(data);
    default:
      return {};
  }
}

inline double as_double(const c10::IValue& number) {
  if (number.isDouble()) return number.toDouble();
  return number.isInt() ? static_cast<double>(number.toInt()) : number.toBool();
}

class Signature {
 public:
  // False if an argument is of a kind that has no place in a key.
  bool describe(const c10::FunctionSchema& schema, const std::vector<Constants>& constants,
                Arguments arguments, py::handle device) {
    add(reinterpret_cast<int64_t>(&schema), reinterpret_cast<int64_t>(device.ptr()));
    add(static_cast<int64_t>(c10::get_default_dtype_as_scalartype()));
    for (size_t i = 0; i < arguments.size(); ++i) {
      const c10::IValue number = as_number(arguments[i]);
      if (number.isNone() || !constants[i] || contains(*constants[i], as_double(number))) {
        if (!describe(number.isNone() ? arguments[i] : number)) return false;
        continue;
      }
      // Dispatch leaves out an argument that has its default value.
      const auto& fallback = schema.arguments()[i].default_value();
      add(kScalar, number.isInt() + 2 * number.isDouble(), fallback && *fallback == arguments[i]);
    }
    return true;
  }

  Key key;

 private:
  enum Tag { kNone, kScalar, kInt, kDouble, kBool, kComplex, kTensor, kList, kString, kCpu };

  static bool contains(const std::vector<double>& values, double value) {
    return std::find(values.begin(), values.end(), value) != values.end();
  }

  template <typename... Words>
  bool add(Words... words) {
    key.add(words...);
    return true;
  }

  bool describe(const c10::IValue& value) {
    if (value.isTensor()) return describe(value.toTensor());
    if (value.isNone()) return add(kNone);
    if (value.isInt()) return add(kInt, value.toInt());
    if (value.isDouble()) return add(kDouble, std::bit_cast<int64_t>(value.toDouble()));
    if (value.isBool()) return add(kBool, value.toBool());
    if (value.isComplexDouble()) return add(kComplex);  // never bound, whatever its value
    if (value.isDevice()) return add(kCpu);
    if (value.isString()) {
      const std::string& text = value.toStringRef();
      add(kString, text.size());
      key.add_all(text);
      return true;
    }
    if (!value.isList()) return false;
    const Arguments items = value.toListRef();
    add(kList, items.size());
    return std::all_of(items.begin(), items.end(), [&](auto& item) { return describe(item); });
  }

  bool describe(const at::Tensor& tensor) {
    if (!tensor.defined()) return add(kNone);
    add(kTensor, has_python_dispatch(tensor), tensor.scalar_type(), tensor.dim());
    key.add_all(tensor.sizes());
    key.add_all(tensor.strides());
    return !is_number(tensor) || (tensor.is_complex() && add(kComplex));
  }
};

}  // namespace eagerbackend

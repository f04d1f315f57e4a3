// Takes a call apart as `binding/signature.py` does. Its key may be finer, but never coarser.
#pragma once

#include <c10/core/DefaultDtype.h>

#include "operands.h"

namespace eagerbackend {

// What the schema makes of a number that is given for an argument.
struct Role {
  bool is_size = false, is_scalar = false;
  std::vector<double> constants;  // the values for which it is no scalar after all
};

// A Python number, as dispatch would hand it to Python.
inline std::optional<Number> as_number(const c10::IValue& value) {
  if (value.isInt()) return Number::of(value.toInt());
  if (value.isDouble()) return Number::of(value.toDouble());
  if (value.isBool()) return Number::of(value.toBool());
  if (!value.isTensor() || !value.toTensor().defined() || !is_number(value.toTensor())) return {};
  const void* data = value.toTensor().const_data_ptr();
  const c10::ScalarType dtype = value.toTensor().scalar_type();
  if (dtype == c10::kLong) return Number::of(*static_cast<const int64_t*>(data));
  if (dtype == c10::kDouble) return Number::of(*static_cast<const double*>(data));
  if (dtype == c10::kBool) return Number::of(*static_cast<const bool*>(data));
  return {};
}

inline std::optional<c10::complex<double>> as_complex(const c10::IValue& value) {
  if (value.isComplexDouble()) return value.toComplexDouble();
  if (!value.isTensor() || !is_number(value.toTensor())) return {};
  if (value.toTensor().scalar_type() != c10::kComplexDouble) return {};
  return *static_cast<const c10::complex<double>*>(value.toTensor().const_data_ptr());
}

class Signature {
 public:
  // False if an argument is of a kind that has no place in a key.
  bool describe(const c10::FunctionSchema& schema, const std::vector<Role>& roles, Values arguments,
                const Device* device) {
    add(reinterpret_cast<int64_t>(&schema), reinterpret_cast<int64_t>(device));
    add(c10::get_default_dtype_as_scalartype());
    for (size_t i = 0; i < arguments.size(); ++i) {
      const Role& role = roles[i];
      const auto number = role.is_scalar ? as_number(arguments[i]) : std::nullopt;
      if (number && std::ranges::count(role.constants, number->real) == 0) {
        // Dispatch leaves out an argument that has its default value.
        const auto& fallback = schema.arguments()[i].default_value();
        add(kScalar + 16 * number->kind + 64 * (fallback && *fallback == arguments[i]));
      } else if (!describe(arguments[i], role.is_size)) {
        return false;
      }
    }
    return true;
  }

  Words key, inputs;

 private:
  enum Tag { kNone, kScalar, kSize, kConstant, kComplex, kTensor, kList, kString, kCpu };

  template <typename... Word>
  bool add(Word... words) {
    return (key.push_back(static_cast<int64_t>(words)), ...), true;
  }

  bool describe(const c10::IValue& value, bool is_size) {
    if (value.isTensor() && !value.toTensor().defined()) return add(kNone);
    if (value.isTensor() && !is_number(value.toTensor())) {
      const c10::IntArrayRef sizes = value.toTensor().sizes(), strides = value.toTensor().strides();
      inputs.append({sizes.data(), sizes.size()}), inputs.append({strides.data(), strides.size()});
      return add(kTensor + 16 * int(value.toTensor().scalar_type()) + (sizes.size() << 16));
    }
    if (value.isNone()) return add(kNone);
    if (is_size && value.isInt()) return inputs.push_back(value.toInt()), add(kSize);
    if (const auto number = as_number(value)) {
      const bool is_float = number->kind == Number::kFloat;
      add(kConstant + 16 * number->kind,
          is_float ? std::bit_cast<int64_t>(number->real) : number->whole);
      return !is_size;
    }
    if (as_complex(value)) return add(kComplex);  // never a constant of a recipe
    if (value.isDevice()) return add(kCpu);
    if (value.isString()) {
      add(kString, value.toStringRef().size());
      return std::ranges::copy(value.toStringRef(), std::back_inserter(key)), true;
    }
    if (!value.isList()) return false;
    add(kList, value.toListRef().size());
    return std::ranges::all_of(value.toListRef(),
                               [&](auto& item) { return describe(item, is_size); });
  }
};

}  // namespace eagerbackend

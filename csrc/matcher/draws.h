// Turns the commonest draws into ops of `composed/counter_random.py`, as `distributions.py` does.
#pragma once

#include <ATen/ops/randint.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/DefaultDtype.h>

#include "operands.h"

PyObject* THPGenerator_Wrap(const at::Generator& generator);  // from libtorch_python

namespace eagerbackend {

class Draw {
 public:
  Draw(const c10::FunctionSchema& schema, Values arguments, const Operands& operands)
      : schema_(schema), arguments_(arguments), operands_(operands) {}

  // If it is not, Python takes the call, or has torch refuse it.
  bool is_usual() const {
    const auto generator = named("generator").toOptional<at::Generator>();
    if (generator && generator->device().is_cuda() != operands_.place.is_cuda()) return false;
    if (named("layout").toOptional<c10::Layout>().value_or(c10::kStrided) != c10::kStrided ||
        named("pin_memory") == true || named("train") == false || !named("names").isNone()) {
      return false;
    }
    const c10::ScalarType type = dtype();
    if (has("high")) return type == c10::kLong && has_elements() && has_usual_range();
    const bool is_narrow = type == c10::kFloat || type == c10::kHalf || type == c10::kBFloat16;
    const bool is_mask = type == c10::kBool && has("p") && !has("train");
    return (is_narrow || is_mask) && has_elements() && has_usual_numbers();
  }

  // Those of the op that draws. This takes a key, and may record a fill.
  torch::jit::Stack keyed_arguments() const {
    const at::Tensor first = target();
    const auto [key, other_key] = next_key();
    if (has("high")) return {first, key, other_key, low(), named("high").toInt() - low()};
    if (!has("p")) return {first, key, other_key};
    const double p = named("p").toDouble();
    if (!has("train")) return {first, key, other_key, p};
    return {first, key, other_key, 1 - p, 1 / (1 - p)};
  }

 private:
  bool has(const char* name) const { return schema_.argumentIndexWithName(name).has_value(); }

  c10::IValue named(const char* name) const {
    const auto position = schema_.argumentIndexWithName(name);
    return position ? arguments_[*position] : c10::IValue();
  }

  c10::ScalarType dtype() const {
    return named("dtype").toOptional<c10::ScalarType>().value_or(
        has("size") ? c10::get_default_dtype_as_scalartype()
                    : arguments_[0].toTensor().scalar_type());
  }

  bool has_elements() const {
    if (!has("size"))
      return operands_.all.size() == 1 && operands_.all[0].cell && operands_.all[0].tensor->numel();
    const c10::IValue size = named("size");
    const auto is_positive = [](const c10::IValue& n) { return n.isInt() && n.toInt() > 0; };
    return std::ranges::all_of(size.toListRef(), is_positive);
  }

  int64_t low() const { return has("low") ? named("low").toInt() : 0; }

  bool has_usual_range() const {
    const auto is_small = [](const c10::IValue& end) {
      return end.isInt() && std::abs(end.toInt() / 2) < INT64_MAX / 4;
    };
    return is_small(named("high")) && (!has("low") || is_small(named("low"))) &&
           low() < named("high").toInt();
  }

  // A probability between 0 and 1, or else the default bounds and moments.
  bool has_usual_numbers() const {
    if (const c10::IValue p = named("p"); !p.isNone())
      return p.isDouble() && 0 < p.toDouble() && p.toDouble() < 1;
    for (size_t i = 0; i < arguments_.size(); ++i) {
      if (arguments_[i].isDouble() && arguments_[i] != *schema_.arguments()[i].default_value())
        return false;
    }
    return true;
  }

  at::Tensor target() const {
    if (!has("dtype")) return arguments_[0].toTensor();
    const auto device = named("device").toOptional<c10::Device>();
    if (has("size")) return at::zeros(named("size").toIntVector(), dtype(), {}, device, {});
    return at::zeros_like(arguments_[0].toTensor(), dtype(), {}, device, {},
                          named("memory_format").toOptional<c10::MemoryFormat>());
  }

  // As in `_frontend/random_keys.py`.
  std::pair<int64_t, int64_t> next_key() const {
    const auto generator = named("generator").toOptional<at::Generator>();
    package.wait_for_turn();
    if (operands_.place.is_cuda()) {
      const py::object given = generator ? own(THPGenerator_Wrap(*generator)) : py::none();
      return package.cuda_key(int(operands_.place.index()), given)
          .cast<std::pair<int64_t, int64_t>>();
    }
    c10::impl::ForceDispatchKeyGuard native(package.native_included, package.native_excluded);
    const at::Tensor key = at::randint(INT32_MIN, int64_t{INT32_MAX} + 1, {2}, generator);
    return {key.const_data_ptr<int64_t>()[0], key.const_data_ptr<int64_t>()[1]};
  }

  const c10::FunctionSchema& schema_;
  Values arguments_;
  const Operands& operands_;
};

}  // namespace eagerbackend

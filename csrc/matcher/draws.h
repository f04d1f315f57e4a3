// With `kernel_random`, turns `rand` and `randn` into the ops of `composed/counter_random.py`.
#pragma once

#include <ATen/ops/randint.h>
#include <c10/core/DefaultDtype.h>

#include "operands.h"

namespace eagerbackend {

// The size and the key for such an op. Nothing, and no key is drawn, if the result is unusual.
inline std::optional<torch::jit::Stack> keyed_arguments(const c10::FunctionSchema& schema,
                                                        Values arguments) {
  const auto named = [&](const char* name) {
    const auto position = schema.argumentIndexWithName(name);
    return position ? arguments[*position] : c10::IValue();
  };
  const auto dtype = named("dtype").toOptional<c10::ScalarType>();
  const bool is_usual =
      dtype.value_or(c10::get_default_dtype_as_scalartype()) == c10::kFloat &&
      named("layout").toOptional<c10::Layout>().value_or(c10::kStrided) == c10::kStrided &&
      !named("pin_memory").toOptional<bool>().value_or(false) && named("names").isNone();
  std::vector<int64_t> size;
  for (const c10::IValue& n : arguments[0].toListRef()) size.push_back(n.isInt() ? n.toInt() : 0);
  if (!is_usual || std::ranges::any_of(size, [](int64_t n) { return n <= 0; })) return {};

  package.wait_for_turn();
  c10::impl::ForceDispatchKeyGuard native(package.native_included, package.native_excluded);
  const at::Tensor key = at::randint(INT32_MIN, int64_t{INT32_MAX} + 1, {2},
                                     named("generator").toOptional<at::Generator>());
  const int64_t* halves = key.const_data_ptr<int64_t>();
  return torch::jit::Stack{size, halves[0], halves[1]};
}

}  // namespace eagerbackend

// Takes the calls that reach the kernels of named devices, such as `iree:1`, past the Python key.
#pragma once

#include "dispatch.h"

namespace eagerbackend {

inline auto& named_kernels = *new std::map<const c10::FunctionSchema*, c10::SafeKernelFunction>;

// Python checks that the device has room for it.
inline bool makes_large_tensor(Values arguments) {
  if (arguments.empty() || !arguments[0].isList()) return false;
  double elements = 1;
  for (const c10::IValue& n : arguments[0].toListRef()) elements *= n.isInt() ? n.toInt() : 1;
  return elements >= named.large_elements;
}

inline void intercept_named(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  Gil gil;
  const c10::SafeKernelFunction& python = named_kernels.at(&op.schema());
  const Values arguments = torch::jit::last(*stack, op.schema().arguments().size());
  if (routes.count(&op.schema()) && !makes_large_tensor(arguments))
    return Call(op, keys, stack).run(&python);
  python.callBoxed(op, keys, stack);
}

inline void attend_named(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  if (!has_dropout(op, *stack)) return attend(op, stack);
  named_kernels.at(&op.schema()).callBoxed(op, keys, stack);
}

inline void name_devices(py::handle place, py::object devices, py::object thread,
                         int64_t large_elements, py::handle schemas, py::handle attention) {
  const c10::Device device = reinterpret_cast<THPDevice*>(place.ptr())->device;
  const c10::DispatchKey key = c10::computeDispatchKey({}, {}, device);
  named = {device.type(), key, devices.release(), thread.release(), large_elements};
  for (py::handle schema : schemas) {
    const c10::OperatorHandle op = operator_of(schema);
    named_kernels.emplace(&op.schema(), op.getComputedKernelForDispatchKey(key));
    replace_kernel<&intercept_named>(op, key);
  }
  const auto autograd = c10::getAutogradKeyFromBackend(c10::toBackendComponent(key));
  const c10::OperatorHandle op = operator_of(attention);
  named_kernels.emplace(&op.schema(), op.getComputedKernelForDispatchKey(autograd));
  replace_kernel<&attend_named>(op, autograd);
}

}  // namespace eagerbackend

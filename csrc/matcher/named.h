// Takes the calls that reach the kernels of named devices, such as `iree:1`, past the Python key.
#pragma once

#include "dispatch.h"

namespace eagerbackend {

inline auto& named_kernels = *new std::map<const c10::FunctionSchema*, c10::SafeKernelFunction>;

inline void intercept_named(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  Gil gil;
  const c10::SafeKernelFunction& python = named_kernels.at(&op.schema());
  if (routes.count(&op.schema())) return Call(op, keys, stack).run(&python);
  python.callBoxed(op, keys, stack);
}

inline void name_devices(py::handle place, py::object devices, py::object thread,
                         py::handle schemas, py::handle attention) {
  const c10::Device device = reinterpret_cast<THPDevice*>(place.ptr())->device;
  const c10::DispatchKey key = c10::computeDispatchKey({}, {}, device);
  named = {device.type(), key, devices.release(), thread.release()};
  for (py::handle schema : schemas) {
    const c10::OperatorHandle op = operator_of(schema);
    named_kernels.emplace(&op.schema(), op.getComputedKernelForDispatchKey(key));
    replace_kernel<&intercept_named>(op, key);
  }
  const auto autograd = c10::getAutogradKeyFromBackend(c10::toBackendComponent(key));
  replace_kernel<&attend>(operator_of(attention), autograd);
}

}  // namespace eagerbackend

// Takes the calls that reach the kernels of named devices, such as `iree:1`, past the Python key.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "dispatch.h"

namespace eagerbackend {

// Does what torch's guard for Python backends does, which asks Python for its type at each use.
struct NamedGuard final : c10::impl::NoOpDeviceGuardImpl<c10::kMeta> {
  c10::DeviceType type() const override { return named.type; }
  c10::Device getDevice() const override { return {named.type, 0}; }
  c10::Device exchangeDevice(c10::Device) const override { return getDevice(); }
  c10::Stream stream() const { return c10::Stream(c10::Stream::DEFAULT, getDevice()); }
  c10::Stream getStream(c10::Device) const noexcept override { return stream(); }
  c10::Stream getNewStream(c10::Device, int) const override { return stream(); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return stream(); }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
};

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
  c10::impl::DeviceGuardImplRegistrar(named.type, new NamedGuard);
  for (py::handle schema : schemas) {
    const c10::OperatorHandle op = operator_of(schema);
    named_kernels.emplace(&op.schema(), op.getComputedKernelForDispatchKey(key));
    replace_kernel<&intercept_named>(op, key);
  }
  const auto autograd = c10::getAutogradKeyFromBackend(c10::toBackendComponent(key));
  replace_kernel<&attend>(operator_of(attention), autograd);
}

}  // namespace eagerbackend

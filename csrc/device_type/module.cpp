// What torch's C++ asks of a type of device: a guard, hooks, and pinned memory. All work is queued
// on one stream of each device, so streams and events have nothing to order.
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <mutex>
#include <unordered_set>

#include "../shared/system.h"
#include "generator.h"

namespace {

c10::DeviceIndex device_count = 0;
thread_local c10::DeviceIndex current_index = 0;  // which only Python changes

struct Guard final : c10::impl::NoOpDeviceGuardImpl<c10::kMeta> {
  explicit Guard(c10::DeviceType kind) : kind(kind) {}
  c10::DeviceType type() const override { return kind; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  c10::Device getDevice() const override { return {kind, current_index}; }
  c10::Device exchangeDevice(c10::Device) const override { return getDevice(); }
  c10::Stream getStream(c10::Device device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream getNewStream(c10::Device device, int) const override { return getStream(device); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    return getStream(device);
  }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}

  const c10::DeviceType kind;
};

// Transfers go through the runtime's own staging memory, so this is ordinary memory with a mark.
struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t nbytes) override {
    void* data = c10::alloc_cpu(nbytes);
    const std::lock_guard held(mutex);
    blocks.insert(data);
    return {data, data, &release, c10::kCPU};
  }
  void copy_data(void* target, const void* source, size_t nbytes) const override {
    default_copy_data(target, source, nbytes);
  }
  bool owns(const void* data) {
    const std::lock_guard held(mutex);
    return data && blocks.contains(data);
  }
  static void release(void* data);

  std::mutex mutex;
  std::unordered_set<const void*> blocks;
};

PinnedAllocator& pinned = *new PinnedAllocator;  // tensors may outlive static objects

void PinnedAllocator::release(void* data) {
  const std::lock_guard held(pinned.mutex);
  pinned.blocks.erase(data);
  c10::free_cpu(data);
}

template <class Interface>
struct Hooks : Interface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* data) const override { return pinned.owns(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned; }
};

struct CudaHooks final : Hooks<at::CUDAHooksInterface> {
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<CudaGenerator>(index);
  }
};

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void claim(bool is_cuda) {
  const c10::DeviceType kind = is_cuda ? c10::kCUDA : c10::kPrivateUse1;
  const auto unlock = [] { pinned.mutex.unlock(); };  // a loader forks while another one pins
  eagerbackend::os::around_fork([] { pinned.mutex.lock(); }, unlock, unlock);
  c10::impl::DeviceGuardImplRegistrar(kind, new Guard(kind));
  if (!is_cuda)
    return at::RegisterPrivateUse1HooksInterface(new Hooks<at::PrivateUse1HooksInterface>);
  // Torch reads its registry of hooks once, and may have done so. They have no state to lose.
  static_assert(sizeof(CudaHooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) CudaHooks;
}

void set_count(int count) { device_count = static_cast<c10::DeviceIndex>(count); }

void set_current(int index) { current_index = static_cast<c10::DeviceIndex>(index); }
}

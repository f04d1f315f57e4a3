// Asks the CUDA and Vulkan drivers how much of a GPU's memory is in use.
//
// The drivers' libraries are opened at run time and their few prototypes are restated here, so
// building needs no toolkit. Each entry point returns null, or a message that says what failed.

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

namespace eagerbackend {

class Library {
 public:
  // Never closed: drivers do not survive being unloaded.
  explicit Library(const char* name) : handle_(dlopen(name, RTLD_NOW | RTLD_LOCAL)) {
    if (!handle_) throw std::runtime_error(dlerror());
  }

  template <typename Function>
  Function* find(const char* name) const {
    void* symbol = dlsym(handle_, name);
    if (!symbol) throw std::runtime_error(std::string("the driver has no ") + name);
    return reinterpret_cast<Function*>(symbol);
  }

  // Calls a function whose result is zero on success.
  template <typename Function, typename... Arguments>
  void call(const char* name, Arguments... arguments) const {
    if (int status = find<Function>(name)(arguments...)) {
      throw std::runtime_error(std::string(name) + " returned error " + std::to_string(status));
    }
  }

 private:
  void* handle_;
};

template <typename Action>
struct AtExit {
  Action action;
  ~AtExit() { action(); }
};
template <typename Action>
AtExit(Action) -> AtExit<Action>;

template <typename Body>
const char* reporting_errors(Body body) {
  thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

namespace cuda {

using Context = void*;
using Init = int(unsigned flags);
using DeviceGet = int(int* device, int ordinal);
using PrimaryCtxRetain = int(Context* context, int device);
using PrimaryCtxRelease = int(int device);
using CtxPushCurrent = int(Context context);
using CtxPopCurrent = int(Context* context);
using MemGetInfo = int(size_t* free, size_t* total);

void report(int ordinal, int64_t* used, int64_t* total) {
  Library driver("libcuda.so.1");
  int device = 0;
  Context context = nullptr;
  driver.call<Init>("cuInit", 0u);
  driver.call<DeviceGet>("cuDeviceGet", &device, ordinal);

  // The figures belong to the current context; the caller's own is put back afterwards.
  auto* release = driver.find<PrimaryCtxRelease>("cuDevicePrimaryCtxRelease_v2");
  auto* pop = driver.find<CtxPopCurrent>("cuCtxPopCurrent_v2");
  driver.call<PrimaryCtxRetain>("cuDevicePrimaryCtxRetain", &context, device);
  AtExit released{[&] { release(device); }};
  driver.call<CtxPushCurrent>("cuCtxPushCurrent_v2", context);
  AtExit popped{[&] { pop(&context); }};

  size_t free_bytes = 0, total_bytes = 0;
  driver.call<MemGetInfo>("cuMemGetInfo_v2", &free_bytes, &total_bytes);
  *used = static_cast<int64_t>(total_bytes - free_bytes);
  *total = static_cast<int64_t>(total_bytes);
}

}  // namespace cuda

namespace vulkan {

using Handle = void*;
constexpr uint32_t kVersion11 = (1u << 22) | (1u << 12);
constexpr uint32_t kDeviceLocalHeap = 1;
constexpr int kMostHeaps = 16;

struct ApplicationInfo {
  int32_t type = 0;
  const void* next = nullptr;
  const char* name = "eagerbackend";
  uint32_t version = 0;
  const char* engine = nullptr;
  uint32_t engine_version = 0;
  uint32_t api_version = kVersion11;
};

struct InstanceCreateInfo {
  int32_t type = 1;
  const void* next = nullptr;
  uint32_t flags = 0;
  const ApplicationInfo* application = nullptr;
  uint32_t layer_count = 0;
  const char* const* layers = nullptr;
  uint32_t extension_count = 0;
  const char* const* extensions = nullptr;
};

struct IdProperties {
  int32_t type = 1000071004;
  void* next = nullptr;
  uint8_t device_uuid[16] = {};
  uint8_t rest[32] = {};
};

struct Properties {
  int32_t type = 1000059001;
  void* next = nullptr;
  alignas(8) uint8_t unread[824] = {};
};

struct Extension {
  char name[256];
  uint32_t version;
};

struct Heap {
  uint64_t size;
  uint32_t flags;
};

struct MemoryProperties {
  int32_t type = 1000059006;
  void* next = nullptr;
  uint32_t memory_type_count = 0;
  uint32_t memory_types[32][2] = {};
  uint32_t heap_count = 0;
  Heap heaps[kMostHeaps] = {};
};

struct MemoryBudget {
  int32_t type = 1000237000;
  void* next = nullptr;
  uint64_t budget[kMostHeaps] = {};
  uint64_t usage[kMostHeaps] = {};
};

using CreateInstance = int(const InstanceCreateInfo*, const void* allocator, Handle* instance);
using DestroyInstance = void(Handle instance, const void* allocator);
using EnumerateDevices = int(Handle instance, uint32_t* count, Handle* devices);
using EnumerateExtensions = int(Handle device, const char* layer, uint32_t* count, Extension*);
using GetProperties = void(Handle device, Properties*);
using GetMemoryProperties = void(Handle device, MemoryProperties*);

template <typename Item, typename Function, typename... Leading>
std::vector<Item> enumerate(const Library& loader, const char* name, Leading... leading) {
  uint32_t count = 0;
  loader.call<Function>(name, leading..., &count, nullptr);
  std::vector<Item> items(count);
  loader.call<Function>(name, leading..., &count, items.data());
  items.resize(count);
  return items;
}

Handle find_device(const Library& loader, Handle instance, const uint8_t* uuid) {
  for (Handle device :
       enumerate<Handle, EnumerateDevices>(loader, "vkEnumeratePhysicalDevices", instance)) {
    IdProperties id;
    Properties properties;
    properties.next = &id;
    loader.find<GetProperties>("vkGetPhysicalDeviceProperties2")(device, &properties);
    if (std::memcmp(id.device_uuid, uuid, sizeof id.device_uuid) == 0) return device;
  }
  throw std::runtime_error("no Vulkan device has that UUID");
}

bool has_budget(const Library& loader, Handle device) {
  for (const Extension& extension : enumerate<Extension, EnumerateExtensions>(
           loader, "vkEnumerateDeviceExtensionProperties", device, nullptr)) {
    if (std::strcmp(extension.name, "VK_EXT_memory_budget") == 0) return true;
  }
  return false;
}

void report(const uint8_t* uuid, int64_t* used, int64_t* total) {
  Library loader("libvulkan.so.1");
  ApplicationInfo application;
  InstanceCreateInfo info;
  info.application = &application;
  Handle instance = nullptr;
  auto* destroy = loader.find<DestroyInstance>("vkDestroyInstance");
  loader.call<CreateInstance>("vkCreateInstance", &info, nullptr, &instance);
  AtExit destroyed{[&] { destroy(instance, nullptr); }};

  Handle device = find_device(loader, instance, uuid);
  MemoryBudget budget;
  MemoryProperties memory;
  if (has_budget(loader, device)) memory.next = &budget;
  loader.find<GetMemoryProperties>("vkGetPhysicalDeviceMemoryProperties2")(device, &memory);

  *used = memory.next ? 0 : -1;
  *total = 0;
  for (uint32_t i = 0; i < memory.heap_count; ++i) {
    const Heap& heap = memory.heaps[i];
    if (!(heap.flags & kDeviceLocalHeap)) continue;
    *total += heap.size;
    // Usage is per instance on some drivers. What the budget leaves out, others are using.
    uint64_t elsewhere = heap.size > budget.budget[i] ? heap.size - budget.budget[i] : 0;
    if (memory.next) *used += budget.usage[i] + elsewhere;
  }
}

}  // namespace vulkan
}  // namespace eagerbackend

extern "C" const char* eagerbackend_cuda_memory(int ordinal, int64_t* used, int64_t* total) {
  return eagerbackend::reporting_errors([&] { eagerbackend::cuda::report(ordinal, used, total); });
}

// `used` is -1 where the driver lacks VK_EXT_memory_budget.
extern "C" const char* eagerbackend_vulkan_memory(const uint8_t* uuid, int64_t* used,
                                                  int64_t* total) {
  return eagerbackend::reporting_errors([&] { eagerbackend::vulkan::report(uuid, used, total); });
}

// Asks the CUDA and Vulkan drivers how much of a GPU's memory is in use.
//
// Python finds the drivers' functions, and their few structures are restated here, so building
// needs no toolkit.

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

namespace eagerbackend::reporter {

using Find = void* (*)(const char* function);

class Library {
 public:
  explicit Library(Find find) : find_(find) {}

  // The arguments must have the types of the function's parameters.
  template <typename Result, typename... Arguments>
  Result invoke(const char* name, Arguments... arguments) const {
    void* symbol = find_(name);
    if (!symbol) throw std::runtime_error(std::string("the driver has no ") + name);
    return reinterpret_cast<Result (*)(Arguments...)>(symbol)(arguments...);
  }

  // For a function whose result is zero on success.
  template <typename... Arguments>
  void call(const char* name, Arguments... arguments) const {
    if (int status = invoke<int>(name, arguments...)) {
      throw std::runtime_error(std::string(name) + " returned error " + std::to_string(status));
    }
  }

 private:
  Find find_;
};

struct AtExit {
  std::function<void()> action;
  ~AtExit() { action(); }
};

namespace cuda {

void report(const Library& driver, int ordinal, int64_t* used, int64_t* total) {
  int device = 0;
  void* context = nullptr;
  driver.call("cuInit", 0u);
  driver.call("cuDeviceGet", &device, ordinal);

  // The figures belong to the current context; the caller's own is put back afterwards.
  driver.call("cuDevicePrimaryCtxRetain", &context, device);
  AtExit released{[&] { driver.invoke<int>("cuDevicePrimaryCtxRelease_v2", device); }};
  driver.call("cuCtxPushCurrent_v2", context);
  AtExit popped{[&] { driver.invoke<int>("cuCtxPopCurrent_v2", &context); }};

  size_t free_bytes = 0, total_bytes = 0;
  driver.call("cuMemGetInfo_v2", &free_bytes, &total_bytes);
  *used = static_cast<int64_t>(total_bytes - free_bytes);
  *total = static_cast<int64_t>(total_bytes);
}

}  // namespace cuda

namespace vulkan {

using Handle = void*;
constexpr uint32_t kDeviceLocalHeap = 1;
constexpr int kMostHeaps = 16;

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

bool has_budget(const Library& loader, Handle device) {
  const char* const list = "vkEnumerateDeviceExtensionProperties";
  uint32_t count = 0;
  loader.call(list, device, nullptr, &count, nullptr);
  std::vector<Extension> extensions(count);
  loader.call(list, device, nullptr, &count, extensions.data());
  for (const Extension& extension : extensions) {
    if (std::strcmp(extension.name, "VK_EXT_memory_budget") == 0) return true;
  }
  return false;
}

void report(const Library& loader, Handle device, int64_t* used, int64_t* total) {
  MemoryBudget budget;
  MemoryProperties memory;
  if (has_budget(loader, device)) memory.next = &budget;
  loader.invoke<void>("vkGetPhysicalDeviceMemoryProperties2", device, &memory);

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
}  // namespace eagerbackend::reporter

// Of the CUDA device with an ordinal, or of a physical Vulkan device. `used` is -1 where the driver
// lacks VK_EXT_memory_budget. Returns null, or a message that says what failed.
extern "C" const char* eagerbackend_report_memory(eagerbackend::reporter::Find find, bool is_cuda,
                                                  intptr_t device, int64_t* used, int64_t* total) {
  using namespace eagerbackend::reporter;
  thread_local std::string message;
  try {
    if (is_cuda) cuda::report(Library(find), static_cast<int>(device), used, total);
    if (!is_cuda) vulkan::report(Library(find), reinterpret_cast<void*>(device), used, total);
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

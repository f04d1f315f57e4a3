// A Vulkan driver over lavapipe that imitates a discrete card without Resizable BAR, whose
// division is a product with a reciprocal. The functions named `fake_...` count and limit.
// With NO_WORK set, it drops all kernels: the card is infinitely fast, and every read gives zeros.

#define VK_NO_PROTOTYPES
#include <dlfcn.h>
#include <vulkan/vulkan.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace {

std::atomic<int> submits, dispatches, barriers, shaders_keeping_nan, is_lost;
std::map<std::string, PFN_vkVoidFunction> lavapipes;
#define REAL(name)                                                             \
  [] {                                                                         \
    static const auto real = reinterpret_cast<PFN_##name>(lavapipes.at(#name)); \
    return real;                                                               \
  }()

constexpr VkDeviceSize kWindowBytes = 256 << 20;
constexpr uint32_t kWindowType = 2;
constexpr VkMemoryPropertyFlags kLocal = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
constexpr VkMemoryPropertyFlags kMapped =
    VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
std::map<VkDeviceMemory, VkDeviceSize> in_window;
std::map<VkDeviceMemory, VkDeviceSize> in_card, anywhere;
VkDeviceSize held, taken, peak, room = 8ul << 30;
std::mutex window_mutex;

void memory(VkPhysicalDevice, VkPhysicalDeviceMemoryProperties* out) {
  *out = {3,
          {{kLocal, 0}, {kMapped, 1}, {kLocal | kMapped, 2}},
          3,
          {{8ul << 30, VK_MEMORY_HEAP_DEVICE_LOCAL_BIT},
           {4ul << 30, 0},
           {kWindowBytes, VK_MEMORY_HEAP_DEVICE_LOCAL_BIT}}};
}

void memory2(VkPhysicalDevice gpu, VkPhysicalDeviceMemoryProperties2* out) {
  memory(gpu, &out->memoryProperties);
}

void requirements(VkDevice device, VkBuffer buffer, VkMemoryRequirements* out) {
  REAL(vkGetBufferMemoryRequirements)(device, buffer, out);
  out->memoryTypeBits = 0b111;
}

VkResult allocate(VkDevice device, const VkMemoryAllocateInfo* info,
                  const VkAllocationCallbacks* callbacks, VkDeviceMemory* out) {
  std::lock_guard lock(window_mutex);
  const VkDeviceSize size = info->memoryTypeIndex == kWindowType ? info->allocationSize : 0;
  VkDeviceSize used = size;
  for (const auto& block : in_window) used += block.second;
  const VkDeviceSize local = info->memoryTypeIndex == 0 ? info->allocationSize : 0;
  if (used > kWindowBytes || held + local > room) return VK_ERROR_OUT_OF_DEVICE_MEMORY;
  VkMemoryAllocateInfo plain = *info;
  plain.memoryTypeIndex = 0;
  const VkResult result = REAL(vkAllocateMemory)(device, &plain, callbacks, out);
  if (result != VK_SUCCESS) return result;
  in_window[*out] = size, held += in_card[*out] = local;
  peak = std::max(peak, taken += anywhere[*out] = info->allocationSize);
  return result;
}

void release(VkDevice device, VkDeviceMemory block, const VkAllocationCallbacks* callbacks) {
  std::lock_guard lock(window_mutex);
  in_window.erase(block), held -= in_card[block], in_card.erase(block);
  taken -= anywhere[block], anywhere.erase(block);
  REAL(vkFreeMemory)(device, block, callbacks);
}

VkResult submit(VkQueue queue, uint32_t count, const VkSubmitInfo* infos, VkFence fence) {
  if (is_lost) return VK_ERROR_DEVICE_LOST;
  return ++submits, REAL(vkQueueSubmit)(queue, count, infos, fence);
}

const bool works = getenv("NO_WORK") == nullptr;

// What a dropped kernel leaves in memory would fail a check of indices.
void copy(VkCommandBuffer commands, VkBuffer from, VkBuffer to, uint32_t count,
          const VkBufferCopy* parts) {
  if (works) return REAL(vkCmdCopyBuffer)(commands, from, to, count, parts);
  for (const VkBufferCopy* part = parts; part < parts + count; ++part) {
    const VkDeviceSize start = part->dstOffset / 4 * 4, end = part->dstOffset + part->size;
    REAL(vkCmdFillBuffer)(commands, to, start, (end + 3) / 4 * 4 - start, 0);
  }
}

void dispatch(VkCommandBuffer commands, uint32_t x, uint32_t y, uint32_t z) {
  ++dispatches;
  if (works) REAL(vkCmdDispatch)(commands, x, y, z);
}

template <typename... Rest>
void barrier(VkCommandBuffer commands, Rest... rest) {
  ++barriers, REAL(vkCmdPipelineBarrier)(commands, rest...);
}

template <typename... Rest>
void* barrier_like(void (*)(VkCommandBuffer, Rest...)) {
  return (void*)barrier<Rest...>;
}

VkResult shader(VkDevice device, const VkShaderModuleCreateInfo* info,
                const VkAllocationCallbacks* callbacks, VkShaderModule* out) {
  enum : uint32_t { kMode = 16, kFloat = 22, kConstant = 43, kTimes = 133, kOver = 136 };
  constexpr uint32_t kKeepsNan = 4461, kBound = 3, kHeader = 5;
  std::vector<uint32_t> code(info->pCode, info->pCode + kHeader);
  std::map<uint32_t, uint32_t> ones;  // by their type
  for (auto* at = info->pCode + kHeader; at < info->pCode + info->codeSize / 4; at += *at >> 16) {
    const uint32_t op = *at & 0xffff;
    shaders_keeping_nan += op == kMode && at[2] == kKeepsNan;
    if (op == kOver && ones.count(at[1])) {
      const uint32_t inverse = code[kBound]++;
      code.insert(code.end(), {5 << 16 | kOver, at[1], inverse, ones[at[1]], at[4]});
      code.insert(code.end(), {5 << 16 | kTimes, at[1], at[2], at[3], inverse});
      continue;
    }
    code.insert(code.end(), at, at + (*at >> 16));
    if (op != kFloat) continue;
    const uint32_t one = ones[at[1]] = code[kBound]++;
    if (at[2] == 32) code.insert(code.end(), {4 << 16 | kConstant, at[1], one, 0x3f800000});
    else code.insert(code.end(), {5 << 16 | kConstant, at[1], one, 0, 0x3ff00000});
  }
  VkShaderModuleCreateInfo rough = *info;
  rough.pCode = code.data(), rough.codeSize = 4 * code.size();
  return REAL(vkCreateShaderModule)(device, &rough, callbacks, out);
}

PFN_vkVoidFunction replaced(std::string name, PFN_vkVoidFunction function);

PFN_vkVoidFunction device_function(VkDevice device, const char* name) {
  lavapipes["vkCmdFillBuffer"] = REAL(vkGetDeviceProcAddr)(device, "vkCmdFillBuffer");
  return replaced(name, REAL(vkGetDeviceProcAddr)(device, name));
}

PFN_vkVoidFunction replaced(std::string name, PFN_vkVoidFunction function) {
  static const std::map<std::string, void*> ours = {
      {"vkGetDeviceProcAddr", (void*)device_function},
      {"vkGetPhysicalDeviceMemoryProperties", (void*)memory},
      {"vkGetPhysicalDeviceMemoryProperties2", (void*)memory2},
      {"vkGetBufferMemoryRequirements", (void*)requirements},
      {"vkAllocateMemory", (void*)allocate},
      {"vkFreeMemory", (void*)release},
      {"vkQueueSubmit", (void*)submit},
      {"vkCmdCopyBuffer", (void*)copy},
      {"vkCmdDispatch", (void*)dispatch},
      {"vkCmdPipelineBarrier", barrier_like(PFN_vkCmdPipelineBarrier())},
      {"vkCreateShaderModule", (void*)shader}};
  name = name.substr(0, name.find("KHR"));
  if (function == nullptr || !ours.count(name)) return function;
  return lavapipes[name] = function, reinterpret_cast<PFN_vkVoidFunction>(ours.at(name));
}

void* exported(const char* name) { return dlsym(dlopen("libvulkan_lvp.so", RTLD_NOW), name); }

}  // namespace

extern "C" {

int fake_mebibytes_held() { return held >> 20; }
void fake_leave_room(int mebibytes) { room = VkDeviceSize(mebibytes) << 20; }
// Of all heaps together, since this was last asked.
int fake_peak_mebibytes() { return std::exchange(peak, taken) >> 20; }
void fake_lose_device() { is_lost = true; }
int fake_dispatches() { return dispatches; }  // as they are recorded
int fake_allocations() { return anywhere.size(); }
int fake_barriers() { return barriers; }
int fake_submits() { return submits; }
int fake_shaders_keeping_nan() { return shaders_keeping_nan; }

VkResult vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t* version) {
  return reinterpret_cast<VkResult (*)(uint32_t*)>(exported(__func__))(version);
}

PFN_vkVoidFunction vk_icdGetInstanceProcAddr(VkInstance instance, const char* name) {
  const auto look_up = reinterpret_cast<PFN_vkGetInstanceProcAddr>(exported(__func__));
  return replaced(name, look_up(instance, name));
}

PFN_vkVoidFunction vk_icdGetPhysicalDeviceProcAddr(VkInstance instance, const char* name) {
  const auto look_up = reinterpret_cast<PFN_vkGetInstanceProcAddr>(exported(__func__));
  return replaced(name, look_up(instance, name));
}
}

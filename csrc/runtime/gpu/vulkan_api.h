// What is used of Vulkan. Each structure is named as in its header, and a test compares them.
#pragma once

#include "driver.h"

namespace eagerbackend::vulkan {

using u32 = uint32_t;
using u64 = uint64_t;
using Null = const void*;  // always null: allocation callbacks, and lists that are empty

// clang-format off
// Its type, and its extension. A base class would lend its padding to the next field.
#define STRUCTURE(name, tag, ...) \
  struct name {                   \
    u32 type = tag;               \
    const void* next = nullptr;   \
    __VA_ARGS__;                  \
  }
STRUCTURE(SubmitInfo, 4, u32 waits; Null semaphores, stages; u32 count; const Handle* commands;
          u32 signals; Null signalled);
STRUCTURE(MemoryAllocateInfo, 5, u64 size; u32 memory_type);
STRUCTURE(FenceCreateInfo, 8, u32 flags);
STRUCTURE(BufferCreateInfo, 12, u32 flags; u64 size; u32 usage, sharing, count; Null families);
STRUCTURE(ShaderModuleCreateInfo, 16, u32 flags; size_t size; const u32* code);
STRUCTURE(PipelineShaderStageCreateInfo, 18, u32 flags, stage; Handle module; const char* name;
          Null specialization);
STRUCTURE(PipelineShaderStageRequiredSubgroupSizeCreateInfo, 1000225001, u32 size);
STRUCTURE(ComputePipelineCreateInfo, 29, u32 flags; PipelineShaderStageCreateInfo stage;
          Handle layout, base; int base_index);
STRUCTURE(PipelineLayoutCreateInfo, 30, u32 flags, count; const Handle* sets; u32 constants;
          Null ranges);
struct DescriptorSetLayoutBinding { u32 binding, kind, count, stages; Null samplers; };
STRUCTURE(DescriptorSetLayoutCreateInfo, 32, u32 flags, count;
          const DescriptorSetLayoutBinding* bindings);
struct DescriptorPoolSize { u32 kind, count; };
STRUCTURE(DescriptorPoolCreateInfo, 33, u32 flags, sets, count; const DescriptorPoolSize* sizes);
STRUCTURE(DescriptorSetAllocateInfo, 34, Handle pool; u32 count; const Handle* layouts);
struct DescriptorBufferInfo { Handle buffer; u64 offset, range; };
STRUCTURE(WriteDescriptorSet, 35, Handle set; u32 binding, element, count, kind; Null images;
          const DescriptorBufferInfo* buffers; Null views);
STRUCTURE(CommandPoolCreateInfo, 39, u32 flags, family);
STRUCTURE(CommandBufferAllocateInfo, 40, Handle pool; u32 level, count);
STRUCTURE(CommandBufferBeginInfo, 42, u32 flags; Null inheritance);
STRUCTURE(MemoryBarrier, 46, u32 before, after);
struct MemoryRequirements { u64 size, alignment; u32 memory_types; };
struct BufferCopy { u64 source, target, size; };
#undef STRUCTURE
// clang-format on

constexpr u32 kTransferUsage = 0x3, kStorageUsage = 0x20, kStorageBuffer = 7, kFullSubgroups = 2;
constexpr u32 kComputeShader = 0x20, kComputeBindPoint = 1, kOneTime = 1, kSimultaneous = 4;
constexpr u32 kDeviceStages = 0x1800, kHostStage = 0x4000;  // compute and transfer
constexpr u32 kDeviceWrites = 0x1040, kDeviceReads = 0x820, kHostReads = 0x2000;
constexpr int kNoHostMemory = -1, kNoDeviceMemory = -2, kTooManyObjects = -10;

struct Driver {
  template <typename Info>
  using Create = Checked<Handle, const Info*, Null, Handle*>;
  using Destroy = Unchecked<Handle, Handle, Null>;

  template <typename Info>
  Handle make(const Create<Info>& create, const Info& info) const {
    Handle made;
    return create(device, &info, nullptr, &made), made;
  }
  // Where that is still possible.
  void release(const Destroy& destroy, Handle handle) const {
    if (process.is_current()) destroy(device, handle, nullptr);
  }

  Lookup find;
  Handle device;
  Create<BufferCreateInfo> create_buffer{find, "vkCreateBuffer"};
  Create<MemoryAllocateInfo> allocate_memory{find, "vkAllocateMemory"};
  Create<FenceCreateInfo> create_fence{find, "vkCreateFence"};
  Create<CommandPoolCreateInfo> create_command_pool{find, "vkCreateCommandPool"};
  Create<DescriptorPoolCreateInfo> create_set_pool{find, "vkCreateDescriptorPool"};
  Create<DescriptorSetLayoutCreateInfo> create_set_layout{find, "vkCreateDescriptorSetLayout"};
  Create<PipelineLayoutCreateInfo> create_layout{find, "vkCreatePipelineLayout"};
  Create<ShaderModuleCreateInfo> create_shader{find, "vkCreateShaderModule"};
  Checked<Handle, Handle, u32, const ComputePipelineCreateInfo*, Null, Handle*> create_pipelines{
      find, "vkCreateComputePipelines"};
  Destroy destroy_buffer{find, "vkDestroyBuffer"}, free_memory{find, "vkFreeMemory"};
  Destroy destroy_set_pool{find, "vkDestroyDescriptorPool"};
  Destroy destroy_set_layout{find, "vkDestroyDescriptorSetLayout"};
  Destroy destroy_layout{find, "vkDestroyPipelineLayout"};
  Destroy destroy_shader{find, "vkDestroyShaderModule"};
  Destroy destroy_pipeline{find, "vkDestroyPipeline"};
  Unchecked<Handle, Handle, MemoryRequirements*> requirements{find,
                                                              "vkGetBufferMemoryRequirements"};
  Checked<Handle, Handle, Handle, u64> bind_memory{find, "vkBindBufferMemory"};
  Checked<Handle, Handle, u64, u64, u32, char**> map{find, "vkMapMemory"};
  Checked<Handle, const DescriptorSetAllocateInfo*, Handle*> new_sets{find,
                                                                      "vkAllocateDescriptorSets"};
  Unchecked<Handle, u32, const WriteDescriptorSet*, u32, Null> write_sets{find,
                                                                          "vkUpdateDescriptorSets"};
  Checked<Handle, const CommandBufferAllocateInfo*, Handle*> new_commands{
      find, "vkAllocateCommandBuffers"};
  Unchecked<Handle, Handle, u32, const Handle*> free_commands{find, "vkFreeCommandBuffers"};
  Checked<Handle, Handle, u32> reset_command_pool{find, "vkResetCommandPool"};
  Checked<Handle, const CommandBufferBeginInfo*> begin{find, "vkBeginCommandBuffer"};
  Checked<Handle> end{find, "vkEndCommandBuffer"};
  Unchecked<Handle, u32, u32, u32, u32, const MemoryBarrier*, u32, Null, u32, Null> barrier{
      find, "vkCmdPipelineBarrier"};
  Unchecked<Handle, Handle, Handle, u32, const BufferCopy*> copy{find, "vkCmdCopyBuffer"};
  Unchecked<Handle, u32, Handle> bind_pipeline{find, "vkCmdBindPipeline"};
  Unchecked<Handle, u32, Handle, u32, u32, const Handle*, u32, Null> bind_sets{
      find, "vkCmdBindDescriptorSets"};
  Unchecked<Handle, u32, u32, u32> dispatch{find, "vkCmdDispatch"};
  Unchecked<Handle, u32, u32, Handle*> get_queue{find, "vkGetDeviceQueue"};
  Checked<Handle, u32, const SubmitInfo*, Handle> submit{find, "vkQueueSubmit"};
  Checked<Handle, u32, const Handle*, u32, u64> await_fences{find, "vkWaitForFences"};
  Checked<Handle, u32, const Handle*> reset_fences{find, "vkResetFences"};
  Process process;
};

}  // namespace eagerbackend::vulkan

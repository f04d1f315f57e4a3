// The stream of a Vulkan device. A batch is a command buffer that is kept. Its parameters are
// copied to one place before each run, so it can be queued again while it is still running.
#pragma once

#include <map>

#include "stream.h"
#include "vulkan_api.h"

namespace eagerbackend::vulkan {

struct Kernel : Code {
  explicit Kernel(const Driver& vk) : vk(vk) {}
  ~Kernel() override {
    vk.release(vk.destroy_pipeline, pipeline), vk.release(vk.destroy_shader, shader);
    vk.release(vk.destroy_layout, layout), vk.release(vk.destroy_set_layout, set_layout);
  }
  const Driver& vk;
  Handle set_layout = nullptr, layout = nullptr, shader = nullptr, pipeline = nullptr;
};

struct Commands : Recording {
  Commands(const Driver& vk, Handle pool) : vk(vk), pool(pool) {}
  ~Commands() override {
    vk.free_commands(vk.device, pool, 1, &handle), vk.release(vk.destroy_set_pool, sets);
  }
  const Driver& vk;
  Handle pool, handle = nullptr, sets = nullptr;
};

// What `_devices/vulkan_adapters.py` has chosen. Memory types are in order of preference.
struct Choices {
  u32 family;
  std::vector<u32> device_types, staging_types;
  int64_t largest_allocation, most_bytes;
};

class VulkanStream final : public GpuStream {
 public:
  VulkanStream(std::string name, int64_t most_work, Lookup find, uintptr_t device, Choices choices)
      : GpuStream(std::move(name), most_work, kLeastBatch),
        vk_{std::move(find), Handle(device)},
        choices_(std::move(choices)) {
    const CommandPoolCreateInfo pool{.family = choices_.family};
    vk_.get_queue(vk_.device, choices_.family, 0, &queue_);
    kept_pool_ = vk_.make(vk_.create_command_pool, pool);
    for (Copies& copies : copies_) {
      copies = {vk_.make(vk_.create_command_pool, pool), vk_.make(vk_.create_fence, {})};
    }
    const Chunk staging = new_buffer(2 * kHalfBytes, choices_.staging_types);
    staging_buffer_ = staging.buffer, parameters_ = allocate(kParameterBytes);
    if (!staging_buffer_ || !parameters_) throw std::bad_alloc();
    vk_.map(vk_.device, staging.memory, 0, 2 * kHalfBytes, 0, &staging_);
  }

  // Binding 0 is the parameter block, and the buffers follow. A `subgroup_size` of 0 is any.
  std::shared_ptr<Code> load(const std::string& spirv, const std::string& name, u32 buffers,
                             u32 subgroup_size) {
    check_process();
    const auto kernel = std::make_shared<Kernel>(vk_);
    std::vector<DescriptorSetLayoutBinding> bindings;
    for (u32 n = 0; n <= buffers; ++n) bindings.push_back({n, kStorageBuffer, 1, kComputeShader});
    std::vector<u32> code(spirv.size() / sizeof(u32));
    std::memcpy(code.data(), spirv.data(), code.size() * sizeof(u32));
    kernel->set_layout =
        vk_.make(vk_.create_set_layout, {.count = buffers + 1, .bindings = bindings.data()});
    kernel->layout = vk_.make(vk_.create_layout, {.count = 1, .sets = &kernel->set_layout});
    kernel->shader = vk_.make(vk_.create_shader, {.size = spirv.size(), .code = code.data()});
    ComputePipelineCreateInfo info{
        .stage = {.stage = kComputeShader, .module = kernel->shader, .name = name.c_str()},
        .layout = kernel->layout};
    const PipelineShaderStageRequiredSubgroupSizeCreateInfo required{.size = subgroup_size};
    if (subgroup_size) info.stage.next = &required, info.stage.flags = kFullSubgroups;
    return vk_.create_pipelines(vk_.device, nullptr, 1, &info, nullptr, &kernel->pipeline), kernel;
  }

 private:
  static constexpr int64_t kPitch = int64_t{1} << 40;  // between the made-up addresses of chunks
  // Most programs have more, so even a loop that never reads cuts each step in the same places.
  static constexpr size_t kLeastBatch = 16;

  struct Chunk {
    Handle buffer = nullptr, memory = nullptr;
    int64_t nbytes = 0;
  };
  // The command buffers that use one half of the staging memory. They are written anew each time.
  struct Copies {
    Handle pool, fence;
    std::vector<Handle> all;
    size_t used = 0;
  };

  template <typename Info>
  bool has_made(const Driver::Create<Info>& create, const Info& info, Handle& made) {
    const int status = create.unchecked(vk_.device, &info, nullptr, &made);
    if (status == kNoHostMemory || status == kNoDeviceMemory || status == kTooManyObjects)
      return false;
    return create.check(status), true;
  }

  // Empty if there is no room.
  Chunk new_buffer(u64 nbytes, const std::vector<u32>& types) {
    Chunk chunk{.nbytes = int64_t(nbytes)};
    const BufferCreateInfo buffer{.size = nbytes, .usage = kTransferUsage | kStorageUsage};
    if (!has_made(vk_.create_buffer, buffer, chunk.buffer)) return {};
    MemoryRequirements needs;
    vk_.requirements(vk_.device, chunk.buffer, &needs);
    const auto type =
        std::ranges::find_if(types, [&](u32 n) { return needs.memory_types >> n & 1; });
    if (type == types.end()) throw DeviceError("none of its memory can hold a buffer");
    const MemoryAllocateInfo info{.size = needs.size, .memory_type = *type};
    if (!has_made(vk_.allocate_memory, info, chunk.memory)) {
      return vk_.release(vk_.destroy_buffer, chunk.buffer), Chunk{};
    }
    return vk_.bind_memory(vk_.device, chunk.buffer, chunk.memory, 0), chunk;
  }

  char* allocate(int64_t nbytes) override {
    if (nbytes > std::min(choices_.largest_allocation, choices_.most_bytes - taken_))
      return nullptr;
    const Chunk chunk = new_buffer(nbytes, choices_.device_types);
    if (!chunk.buffer) return nullptr;
    taken_ += nbytes;
    int64_t number = 1;
    while (!chunks_.emplace(number, chunk).second) ++number;
    return reinterpret_cast<char*>(number * kPitch);
  }

  void free(char* address) override {
    const Chunk chunk = chunks_.extract(reinterpret_cast<int64_t>(address) / kPitch).mapped();
    taken_ -= chunk.nbytes;
    vk_.release(vk_.destroy_buffer, chunk.buffer), vk_.release(vk_.free_memory, chunk.memory);
  }

  DescriptorBufferInfo range_at(const char* address, u64 nbytes) const {
    const u64 place = reinterpret_cast<u64>(address);
    return {chunks_.at(place / kPitch).buffer, place % kPitch, nbytes};
  }

  Handle new_commands(Handle pool) {
    const CommandBufferAllocateInfo info{.pool = pool, .count = 1};
    Handle commands;
    return vk_.new_commands(vk_.device, &info, &commands), commands;
  }

  // It orders all that is before it in the queue, whichever command buffer that is in.
  void barrier(Handle commands, u32 stages = kDeviceStages,
               u32 accesses = kDeviceReads | kDeviceWrites) {
    const MemoryBarrier memory{.before = kDeviceWrites, .after = accesses};
    vk_.barrier(commands, kDeviceStages, stages, 0, 1, &memory, 0, nullptr, 0, nullptr);
  }

  void copy(Handle source, Handle target, const BufferCopy& region) {
    if (!open_) {
      Copies& copies = copies_[half_];
      if (copies.used == copies.all.size()) copies.all.push_back(new_commands(copies.pool));
      const CommandBufferBeginInfo info{.flags = kOneTime};
      vk_.begin(open_ = copies.all[copies.used++], &info);
    }
    barrier(open_), vk_.copy(open_, source, target, 1, &region);
  }

  void end_copies() {
    if (open_) vk_.end(open_), unsent_.push_back(std::exchange(open_, nullptr));
  }

  void copy_in(char* target, const char* staged, int64_t nbytes) override {
    const auto [buffer, offset, size] = range_at(target, nbytes);
    copy(staging_buffer_, buffer, {u64(staged - staging_), offset, size});
  }

  void copy_out(char* staged, const char* source, int64_t nbytes) override {
    const auto [buffer, offset, size] = range_at(source, nbytes);
    copy(buffer, staging_buffer_, {offset, u64(staged - staging_), size});
    barrier(open_, kHostStage, kHostReads);
  }

  void run(const Batch& batch, Replay& replay) override {
    if (!replay.recording) replay.recording = record(batch);
    const int64_t nbytes = batch.parameters.size();
    copy_in(parameters_, stage(batch.parameters.data(), nbytes), nbytes), end_copies();
    unsent_.push_back(static_cast<Commands&>(*replay.recording).handle);
  }

  // A launch goes in the first level after all that it waits for, and a barrier starts each level.
  std::unique_ptr<Commands> record(const Batch& batch) {
    std::vector<std::vector<const Dispatch*>> levels;
    std::vector<size_t> level_of;
    for (const std::set<int>& earlier : batch.dependencies()) {
      size_t level = 0;
      for (int n : earlier) level = std::max(level, level_of[n] + 1);
      if (level == levels.size()) levels.emplace_back();
      levels[level].push_back(&batch.launches[level_of.size()]), level_of.push_back(level);
    }
    auto commands = std::make_unique<Commands>(vk_, kept_pool_);
    const u32 count = batch.launches.size();
    const DescriptorPoolSize size{kStorageBuffer, count + u32(batch.buffers.size())};
    commands->sets = vk_.make(vk_.create_set_pool, {.sets = count, .count = 1, .sizes = &size});
    const CommandBufferBeginInfo info{.flags = kSimultaneous};
    vk_.begin(commands->handle = new_commands(kept_pool_), &info);
    for (const auto& level : levels) {
      barrier(commands->handle);
      for (const Dispatch* launch : level) dispatch(*commands, *launch, batch.buffers_of(*launch));
    }
    return vk_.end(commands->handle), std::move(commands);
  }

  void dispatch(const Commands& commands, const Dispatch& launch, std::span<const Extent> buffers) {
    const auto& kernel = static_cast<const Kernel&>(*launch.code);
    SmallVector<DescriptorBufferInfo, 16> ranges;
    ranges.push_back(range_at(parameters_ + launch.offset, launch.nbytes));
    for (const Extent& buffer : buffers) ranges.push_back(range_at(buffer.address, buffer.nbytes));
    const DescriptorSetAllocateInfo info{
        .pool = commands.sets, .count = 1, .layouts = &kernel.set_layout};
    WriteDescriptorSet write{
        .count = u32(ranges.size()), .kind = kStorageBuffer, .buffers = ranges.data()};
    vk_.new_sets(vk_.device, &info, &write.set);
    vk_.write_sets(vk_.device, 1, &write, 0, nullptr);  // it goes on into the later bindings
    vk_.bind_pipeline(commands.handle, kComputeBindPoint, kernel.pipeline);
    vk_.bind_sets(commands.handle, kComputeBindPoint, kernel.layout, 0, 1, &write.set, 0, nullptr);
    vk_.dispatch(commands.handle, launch.width(), launch.height(), 1);
  }

  void send_with(Handle fence) {
    end_copies();
    const SubmitInfo info{.count = u32(unsent_.size()), .commands = unsent_.data()};
    if (fence || !unsent_.empty()) vk_.submit(queue_, 1, &info, fence);
    unsent_.clear();
  }
  void send() override { send_with(nullptr); }
  void mark(int half) override { send_with(copies_[half].fence); }

  void await(int half) override {
    Copies& copies = copies_[half];
    vk_.await_fences(vk_.device, 1, &copies.fence, true, UINT64_MAX);
    vk_.reset_fences(vk_.device, 1, &copies.fence);
    vk_.reset_command_pool(vk_.device, copies.pool, 0), copies.used = 0;
  }

  const Driver vk_;
  const Choices choices_;
  Handle queue_, kept_pool_, staging_buffer_, open_ = nullptr;
  int64_t taken_ = 0;
  char* parameters_;
  Copies copies_[2];
  std::vector<Handle> unsent_;
  std::map<int64_t, Chunk> chunks_;  // by their addresses over the pitch
};

}  // namespace eagerbackend::vulkan

// The stream of a CUDA device. A kernel's one argument is its parameter block, and a batch that
// comes again becomes a graph.
#pragma once

#include "stream.h"

namespace eagerbackend::cuda {

struct KernelNodeParams {
  Handle function;
  unsigned width, height, depth = 1, threads, threads_y = 1, threads_z = 1, workgroup_bytes;
  void **arguments, **extra;
};

struct Driver {
  Lookup find;
  Handle context;
  Checked<Handle> push{find, "cuCtxPushCurrent_v2"};
  Unchecked<Handle*> pop{find, "cuCtxPopCurrent_v2"};
  Checked<char**, size_t> allocate{find, "cuMemAlloc_v2"};
  Checked<char*> free{find, "cuMemFree_v2"};
  Checked<char**, size_t, unsigned> allocate_pinned{find, "cuMemHostAlloc"};
  Checked<char*, const char*, size_t, Handle> copy{find, "cuMemcpyAsync"};
  Checked<Handle*, unsigned> create_stream{find, "cuStreamCreate"};
  Checked<Handle> synchronize{find, "cuStreamSynchronize"};
  Checked<Handle*, unsigned> create_event{find, "cuEventCreate"};
  Checked<Handle, Handle> record_event{find, "cuEventRecord"};
  Checked<Handle> await_event{find, "cuEventSynchronize"};
  Checked<Handle*, const char*> load_module{find, "cuModuleLoadData"};
  Unchecked<Handle> unload_module{find, "cuModuleUnload"};
  Checked<Handle*, Handle, const char*> get_function{find, "cuModuleGetFunction"};
  Checked<Handle, int, int> set_attribute{find, "cuFuncSetAttribute"};
  Checked<Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle,
          void**, void**>
      launch{find, "cuLaunchKernel"};
  Checked<Handle*, unsigned> create_graph{find, "cuGraphCreate"};
  Checked<Handle*, Handle, const Handle*, size_t, const KernelNodeParams*> add_node{
      find, "cuGraphAddKernelNode"};
  Checked<Handle*, Handle, uint64_t> instantiate{find, "cuGraphInstantiateWithFlags"};
  Checked<Handle, Handle, const KernelNodeParams*> update_node{find,
                                                               "cuGraphExecKernelNodeSetParams"};
  Checked<Handle, Handle> launch_graph{find, "cuGraphLaunch"};
  Unchecked<Handle> destroy_graph{find, "cuGraphDestroy"};
  Unchecked<Handle> destroy_executable{find, "cuGraphExecDestroy"};
  Process process;
};

// Torch uses whichever context is current on its thread, so that is put back.
struct Current {
  explicit Current(const Driver& driver) : driver(driver) { driver.push(driver.context); }
  ~Current() { driver.pop(&popped); }
  const Driver& driver;
  Handle popped;
};

// Undoes something of the driver's, where that is still possible.
inline void release(const Driver& driver, const Unchecked<Handle>& destroy, Handle handle) {
  if (!handle || !driver.process.is_current() || driver.push.unchecked(driver.context)) return;
  destroy(handle), driver.pop(&handle);
}

struct Module {
  explicit Module(const Driver& driver) : driver(driver) {}
  ~Module() { release(driver, driver.unload_module, handle); }
  const Driver& driver;
  Handle handle = nullptr;
};

struct Kernel : Code {
  std::shared_ptr<Module> module;
  Handle function;
  unsigned threads, workgroup_bytes;
};

struct Graph : Recording {
  explicit Graph(const Driver& driver) : driver(driver) {}
  ~Graph() override {
    release(driver, driver.destroy_executable, executable);
    release(driver, driver.destroy_graph, handle);
  }
  const Driver& driver;
  Handle handle = nullptr, executable = nullptr;
  std::vector<Handle> nodes;
  std::vector<char> parameters;  // as the executable has them
};

// A launch as the driver takes it.
struct Arguments {
  Arguments(const Batch& batch, const Dispatch& launch)
      : nbytes(launch.nbytes),
        extra{Handle(kBlock), &batch.parameters[launch.offset], Handle(kBlockSize), &nbytes} {
    const auto& kernel = static_cast<const Kernel&>(*launch.code);
    node = {.function = kernel.function, .width = launch.width(), .height = launch.height()};
    node.threads = kernel.threads, node.workgroup_bytes = kernel.workgroup_bytes;
    node.extra = extra;
  }
  static constexpr intptr_t kBlock = 1, kBlockSize = 2;
  size_t nbytes;
  void* extra[5];
  KernelNodeParams node;
};

class CudaStream final : public GpuStream {
 public:
  CudaStream(std::string name, int64_t most_work, Lookup find, uintptr_t context)
      : GpuStream(std::move(name), most_work, kLeastBatch), cu_{std::move(find), Handle(context)} {
    const Current current(cu_);
    cu_.create_stream(&stream_, kNonBlocking);
    cu_.allocate_pinned(&staging_, 2 * kHalfBytes, 0);
    for (Handle& event : events_) cu_.create_event(&event, kWithoutTiming);
  }

  std::shared_ptr<Code> load(const std::string& ptx, const std::string& name, unsigned threads,
                             unsigned workgroup_bytes) {
    check_process();
    const Current current(cu_);
    const auto kernel = std::make_shared<Kernel>();
    kernel->module = module_of(ptx);
    kernel->threads = threads, kernel->workgroup_bytes = workgroup_bytes;
    cu_.get_function(&kernel->function, kernel->module->handle, name.c_str());
    return cu_.set_attribute(kernel->function, kMostWorkgroupMemory, workgroup_bytes), kernel;
  }

  // Within the GPU, after all earlier work. It has ended when this returns.
  void copy(uintptr_t target, uintptr_t source, int64_t nbytes) {
    wait();
    exclusively([&] {
      const Current current(cu_);
      cu_.copy(reinterpret_cast<char*>(target), reinterpret_cast<char*>(source), nbytes, stream_);
      cu_.synchronize(stream_);
    });
  }

 private:
  static constexpr int kNonBlocking = 1, kWithoutTiming = 2, kMostWorkgroupMemory = 8;
  static constexpr int kOutOfMemory = 2;
  static constexpr size_t kLeastBatch = 128;

  // The kernels that were compiled together share it.
  std::shared_ptr<Module> module_of(const std::string& ptx) {
    std::lock_guard lock(modules_mutex_);
    std::erase_if(modules_, [](const auto& pair) { return pair.second.expired(); });
    if (const auto loaded = modules_[ptx].lock()) return loaded;
    const auto module = std::make_shared<Module>(cu_);
    return cu_.load_module(&module->handle, ptx.c_str()), modules_[ptx] = module, module;
  }

  void copy_in(char* target, const char* source, int64_t nbytes) override {
    Current{cu_}, cu_.copy(target, source, nbytes, stream_);
  }
  void copy_out(char* target, const char* source, int64_t nbytes) override {
    copy_in(target, source, nbytes);
  }
  void mark(int half) override { Current{cu_}, cu_.record_event(events_[half], stream_); }
  void await(int half) override { Current{cu_}, cu_.await_event(events_[half]); }
  void free(char* address) override { Current{cu_}, cu_.free(address); }

  char* allocate(int64_t nbytes) override {
    const Current current(cu_);
    char* address;
    const int status = cu_.allocate.unchecked(&address, nbytes);
    return status == kOutOfMemory ? nullptr : (cu_.allocate.check(status), address);
  }

  // A graph costs far more to make than its launches do, so it waits for the second time.
  void run(const Batch& batch, Replay& replay) override {
    const Current current(cu_);
    if (replay.runs == 1 && batch.launches.size() > 1) replay.recording = record(batch);
    if (replay.recording) return run_graph(batch, static_cast<Graph&>(*replay.recording));
    for (const Dispatch& launch : batch.launches) {
      const Arguments arguments(batch, launch);
      const KernelNodeParams& node = arguments.node;
      cu_.launch(node.function, node.width, node.height, 1, node.threads, 1, 1,
                 node.workgroup_bytes, stream_, nullptr, node.extra);
    }
  }

  // Null if the GPU has no memory for it.
  std::unique_ptr<Graph> record(const Batch& batch) {
    auto graph = std::make_unique<Graph>(cu_);
    cu_.create_graph(&graph->handle, 0);
    for (const std::set<int>& earlier : batch.dependencies()) {
      std::vector<Handle> edges;
      for (int n : earlier) edges.push_back(graph->nodes[n]);
      const Arguments arguments(batch, batch.launches[graph->nodes.size()]);
      cu_.add_node(&graph->nodes.emplace_back(), graph->handle, edges.data(), edges.size(),
                   &arguments.node);
    }
    graph->parameters.assign(batch.parameters.begin(), batch.parameters.end());
    const int status = cu_.instantiate.unchecked(&graph->executable, graph->handle, 0);
    return status == kOutOfMemory ? nullptr : (cu_.instantiate.check(status), std::move(graph));
  }

  // An update leaves the graph's earlier launches as they were.
  void run_graph(const Batch& batch, Graph& graph) {
    for (const Handle* node = graph.nodes.data(); const Dispatch& launch : batch.launches) {
      char *old = &graph.parameters[launch.offset], *block = &batch.parameters[launch.offset];
      if (std::memcmp(old, block, launch.nbytes) != 0) {
        const Arguments arguments(batch, launch);
        cu_.update_node(graph.executable, *node, &arguments.node);
        std::memcpy(old, block, launch.nbytes);
      }
      ++node;
    }
    cu_.launch_graph(graph.executable, stream_);
  }

  const Driver cu_;
  Handle stream_, events_[2];
  std::mutex modules_mutex_;
  std::unordered_map<std::string, std::weak_ptr<Module>> modules_;
};

}  // namespace eagerbackend::cuda

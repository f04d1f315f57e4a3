// A stand-in for NVIDIA's driver, with two GPUs whose memory is the host's.
// It runs PTX only if FAKE_CUDA_TRANSLATOR is the command of translate.py.
// It copies as late as it may, and refuses what belongs to another context than the current one.
// A graph runs its last node first wherever its edges allow, so that a missing one shows.
// The function named by FAKE_CUDA_FAILS returns error 999.

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <mutex>
#include <string>
#include <vector>

#define DRIVER(name, ...) \
  extern "C" int name(__VA_ARGS__) try { \
    const char* failing = getenv("FAKE_CUDA_FAILS"); \
    if (failing && !strcmp(failing, #name)) return 999;
#define END return 0; } catch (...) { return 1; }

constexpr size_t kTotal = size_t{8} << 30;
constexpr int kInvalidDevice = 101, kInvalidContext = 201, kOutOfMemory = 2, kInvalidPtx = 218;
constexpr int kInvalidValue = 1;
thread_local intptr_t current = 0, beneath[8], depth = 0;  // a context is its device plus one
int retained = 0, launches = 0, stray_frees = 0, modules = 0;
int graphs = 0, graph_launches = 0, graph_kernels = 0, node_updates = 0;

struct Code {  // a module or a function
  intptr_t context;
  void* code;
  Code* module;
};
struct Copy {
  void *target, *source;
  size_t size;
};
std::mutex mutex;
std::vector<Copy> copies;
size_t copied = 0;

void finish(size_t count = SIZE_MAX) {
  std::lock_guard guard(mutex);
  for (; copied < std::min(count, copies.size()); ++copied) {
    memcpy(copies[copied].target, copies[copied].source, copies[copied].size);
  }
}

struct NodeParams {
  Code* function;
  unsigned width, height, depth, threads, threads_y, threads_z, bytes;
  void **arguments, **extra;
};
struct Node {
  Node(const NodeParams& given)
      : params(given), block((char*)given.extra[1], *(size_t*)given.extra[3]) {}
  NodeParams params;
  std::string block;  // the driver copies the arguments
  std::vector<size_t> edges;
};
struct Graph {  // a node's handle is its number plus one
  std::vector<Node> nodes;
  Graph* source = nullptr;  // of an executable
  bool is_destroyed = false;
};

int run(Node node, intptr_t stream) {
  const NodeParams& given = node.params;
  if (given.function->module->context != current || stream != current) return kInvalidContext;
  ++launches;
  if (const auto kernel = (void (*)(const unsigned*, void*, size_t))given.function->code) {
    finish();
    std::lock_guard guard(mutex);
    const unsigned shape[] = {given.width, given.height, given.threads, given.bytes};
    kernel(shape, node.block.data(), node.block.size());
  }
  return 0;
}

extern "C" int fake_graphs() { return graphs; }
extern "C" int fake_graph_launches() { return graph_launches; }
extern "C" int fake_graph_kernels() { return graph_kernels; }  // those of `launches` in graphs
extern "C" int fake_node_updates() { return node_updates; }
extern "C" int fake_retained() { return retained; }
extern "C" int fake_launches() { return launches; }
extern "C" int fake_stray_frees() { return stray_frees; }
extern "C" int fake_current() { return current; }

DRIVER(cuInit, unsigned) END
DRIVER(cuDeviceGetCount, int* count) *count = 2; END
DRIVER(cuDeviceGet, int* device, int ordinal) if (ordinal > 1) return kInvalidDevice; *device = ordinal; END
DRIVER(cuDeviceGetName, char* name, int size, int device) snprintf(name, size, "Fake %d", device); END
DRIVER(cuDeviceTotalMem_v2, size_t* total, int) *total = kTotal; END
DRIVER(cuDeviceGetUuid, char* uuid, int device) memset(uuid, device + 1, 16); END
DRIVER(cuDeviceGetAttribute, int* value, int attribute, int device)
  const int multiprocessors = 16, capability_major = 75;
  *value = attribute == capability_major ? 9 - 2 * device : attribute == multiprocessors ? 132 : 0;
END
DRIVER(cuDevicePrimaryCtxRetain, intptr_t* context, int device) *context = device + 1; ++retained; END
DRIVER(cuDevicePrimaryCtxRelease_v2, int) --retained; END
DRIVER(cuCtxSetCurrent, intptr_t context) current = context; END
DRIVER(cuCtxPushCurrent_v2, intptr_t context) beneath[depth++] = current; current = context; END
DRIVER(cuCtxPopCurrent_v2, intptr_t* context) *context = current; current = beneath[--depth]; END
DRIVER(cuMemGetInfo_v2, size_t* free, size_t* total)
  if (!current) return kInvalidContext;
  *total = kTotal;
  *free = kTotal - (size_t(current) * 300 << 20);
END
DRIVER(cuMemAlloc_v2, void** pointer, size_t size)
  if (!current) return kInvalidContext;
  if (size > 1 << 28) return kOutOfMemory;
  *pointer = aligned_alloc(256, size + 256);
END
DRIVER(cuMemFree_v2, void* pointer) stray_frees += !current; finish(); free(pointer); END
DRIVER(cuMemHostAlloc, void** pointer, size_t size, unsigned) *pointer = aligned_alloc(256, size); END
DRIVER(cuStreamCreate, intptr_t* stream, unsigned) *stream = current; END
DRIVER(cuStreamSynchronize, intptr_t stream) if (stream != current) return kInvalidContext; finish(); END
DRIVER(cuMemcpyAsync, void* target, void* source, size_t size, intptr_t stream)
  if (stream != current) return kInvalidContext;
  std::lock_guard guard(mutex);
  copies.push_back({target, source, size});
END
DRIVER(cuEventCreate, size_t** event, unsigned) *event = new size_t(0); END
DRIVER(cuEventRecord, size_t* event, intptr_t) *event = copies.size(); END
DRIVER(cuEventSynchronize, size_t* event) finish(*event); END
DRIVER(cuModuleLoadData, Code** module, const char* ptx)
  if (!current || strncmp(ptx, ".version", 8)) return kInvalidContext;
  *module = new Code{current};
  if (const char* translator = getenv("FAKE_CUDA_TRANSLATOR")) {
    const std::string name = std::to_string(getpid()) + "_" + std::to_string(++modules);
    const std::string path = getenv("FAKE_CUDA_FOLDER") + ("/" + name);
    std::ofstream(path) << ptx;
    if (system((translator + (" '" + path + "'")).c_str())) return kInvalidPtx;
    (*module)->code = dlopen((path + ".so").c_str(), RTLD_NOW);
    if (!(*module)->code) return kInvalidPtx;
  }
END
DRIVER(cuModuleUnload, Code* module)
  if (module->context != current) return kInvalidContext;
  module->context = -1;
END
DRIVER(cuModuleGetFunction, Code** function, Code* module, const char* name)
  *function = new Code{module->context, module->code ? dlsym(module->code, name) : nullptr, module};
  if (module->code && !(*function)->code) return kInvalidPtx;
END
DRIVER(cuFuncSetAttribute) END
DRIVER(cuLaunchKernel, Code* function, unsigned width, unsigned height, unsigned, unsigned threads,
       unsigned, unsigned, unsigned bytes, intptr_t stream, void**, void** extra)
  return run(NodeParams{function, width, height, 1, threads, 1, 1, bytes, nullptr, extra}, stream);
END
DRIVER(cuGraphCreate, Graph** graph, unsigned) *graph = new Graph; END
DRIVER(cuGraphAddKernelNode, size_t* node, Graph* graph, size_t* edges, size_t count, NodeParams* params)
  Node added(*params);
  for (size_t* edge = edges; edge < edges + count; ++edge) {
    if (*edge - 1 >= graph->nodes.size() || std::count(edges, edge, *edge)) return kInvalidValue;
    added.edges.push_back(*edge - 1);
  }
  graph->nodes.push_back(added), *node = graph->nodes.size();
END
DRIVER(cuGraphInstantiateWithFlags, Graph** executable, Graph* graph, uint64_t)
  if (!current) return kInvalidContext;
  *executable = new Graph{graph->nodes, graph}, ++graphs;
END
DRIVER(cuGraphExecKernelNodeSetParams, Graph* executable, size_t node, NodeParams* params)
  if (executable->is_destroyed || executable->source->is_destroyed) return kInvalidValue;
  Node changed(*params);
  changed.edges = executable->nodes.at(node - 1).edges;
  executable->nodes[node - 1] = changed, ++node_updates;
END
DRIVER(cuGraphLaunch, Graph* executable, intptr_t stream)
  if (executable->is_destroyed) return kInvalidValue;
  const std::vector<Node>& nodes = executable->nodes;
  std::vector<bool> has_run(nodes.size());
  const auto is_done = [&](size_t n) -> bool { return has_run[n]; };
  for (size_t n = nodes.size(); n-- > 0;) {
    if (has_run[n] || !std::all_of(nodes[n].edges.begin(), nodes[n].edges.end(), is_done)) continue;
    if (const int status = run(nodes[n], stream)) return status;
    has_run[n] = true, n = nodes.size(), ++graph_kernels;
  }
  ++graph_launches;
END
DRIVER(cuGraphDestroy, Graph* graph) graph->is_destroyed = true; END
DRIVER(cuGraphExecDestroy, Graph* executable) executable->is_destroyed = true; END
DRIVER(cuGetErrorName, int error, const char** text)
  *text = error == kOutOfMemory ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_UNKNOWN";
END

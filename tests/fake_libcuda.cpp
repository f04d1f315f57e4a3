// A stand-in for NVIDIA's driver, with two GPUs whose memory is the host's. It runs no PTX.
// The function named by FAKE_CUDA_FAILS returns error 999.

#include <dlfcn.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#define DRIVER(name, ...) \
  extern "C" int name(__VA_ARGS__) try { \
    const char* failing = getenv("FAKE_CUDA_FAILS"); \
    if (failing && !strcmp(failing, #name)) return 999;
#define END return 0; } catch (...) { return 1; }

constexpr size_t kTotal = size_t{8} << 30;
constexpr int kInvalidDevice = 101, kInvalidContext = 201, kOutOfMemory = 2;
thread_local intptr_t current = 0, beneath[8], depth = 0;  // a context is its device plus one
int retained = 0, launches = 0, stray_frees = 0;

struct CopySide {
  size_t x, y, z, lod, type;
  void *host, *device, *array, *reserved;
  size_t pitch, height;
};
struct Copy3D {
  CopySide source, target;
  size_t width;
};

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
  const int capability_major = 75, memory_pools = 115;
  *value = attribute == capability_major ? 9 - 2 * device : attribute == memory_pools ? 0 : 1 << 16;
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
DRIVER(cuMemAlloc, void** pointer, size_t size)
  if (!current) return kInvalidContext;
  if (size > 1 << 28) return kOutOfMemory;
  *pointer = aligned_alloc(256, size + 256);
END
DRIVER(cuMemFree, void* pointer) stray_frees += !current; free(pointer); END
DRIVER(cuMemHostAlloc, void** pointer, size_t size, unsigned) *pointer = aligned_alloc(256, size); END
DRIVER(cuMemHostGetDevicePointer, void** device, void* host, unsigned) *device = host; END
DRIVER(cuMemcpyAsync, void* target, void* source, size_t size, void*) memcpy(target, source, size); END
DRIVER(cuGraphAddMemcpyNode, void**, void*, void*, size_t, Copy3D* copy, void*)
  memcpy((char*)copy->target.device + copy->target.x, (char*)copy->source.device + copy->source.x, copy->width);
END
DRIVER(cuGraphAddKernelNode) ++launches; END
DRIVER(cuLaunchKernel) ++launches; END
DRIVER(cuLaunchHostFunc, void*, void (*function)(void*), void* data) function(data); END
DRIVER(cuGetErrorName, int error, const char** text)
  *text = error == kOutOfMemory ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_UNKNOWN";
END
DRIVER(cuGetErrorString, int error, const char** text) cuGetErrorName(error, text); END
DRIVER(make_handle, void** handle) *handle = handle; END
DRIVER(succeed) END

DRIVER(cuGetProcAddress, const char* name, void** function, int, uint64_t)
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
  const bool creates = strstr(name, "Create") || strstr(name, "Instantiate") ||
                       strstr(name, "ModuleLoad") || strstr(name, "ModuleGet");
  if (!*function) *function = creates ? (void*)make_handle : (void*)succeed;
END

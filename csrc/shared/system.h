// All that our C++ asks of the operating system. No other file tests for one.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <stdexcept>
#include <string_view>

#ifdef _WIN32
#define NOGDI
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
// It needs the one before it.
#include <psapi.h>
#else
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>
#endif

namespace eagerbackend::os {

using KernelFunction = void (*)(int64_t* block, char* tiles);
using KernelCaller = void (*)(KernelFunction, int64_t* block, char* tiles);

#ifdef _WIN32

// Windows counts all of a mapping against the machine's memory, touched or not.
constexpr int64_t kChunkBytes = 64 << 20;

inline int64_t page_bytes() {
  SYSTEM_INFO facts;
  return GetSystemInfo(&facts), facts.dwPageSize;
}

inline char* map(int64_t nbytes) {
  return static_cast<char*>(
      VirtualAlloc(nullptr, nbytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE));
}

// Only whole mappings come here, since there is no limit on the address space.
inline void unmap(char* start, int64_t) { VirtualFree(start, 0, MEM_RELEASE); }
inline int64_t address_limit() { return INT64_MAX; }

inline void prefer_huge_pages(char*, int64_t) {}

// Unlocking pages that are not locked takes them out of the working set.
inline void discard(char* start, int64_t nbytes) {
  VirtualAlloc(start, nbytes, MEM_RESET, PAGE_READWRITE), VirtualUnlock(start, nbytes);
}

inline int64_t resident_bytes() {
  PROCESS_MEMORY_COUNTERS counters = {};
  GetProcessMemoryInfo(GetCurrentProcess(), &counters, sizeof(counters));
  return counters.WorkingSetSize;
}

inline int64_t process_id() { return GetCurrentProcessId(); }
inline int around_fork(void (*)(), void (*)(), void (*)()) { return 0; }

// Windows grows a stack only through its next page, and System V code may step over that one.
[[gnu::noinline]] inline void grow_stack() {
  volatile char deepest_frame[64 << 10];
  deepest_frame[0] = 0;
}

inline void call_system_v(KernelFunction function, int64_t* block, char* tiles) {
  grow_stack();
  reinterpret_cast<void(__attribute__((sysv_abi))*)(int64_t*, char*)>(function)(block, tiles);
}

constexpr std::string_view kConvention = "windows";
constexpr KernelCaller kSystemVCaller = &call_system_v;

#else

constexpr int64_t kChunkBytes = 1 << 30;

inline int64_t page_bytes() { return sysconf(_SC_PAGESIZE); }

inline char* map(int64_t nbytes) {
  void* start = mmap(nullptr, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return start == MAP_FAILED ? nullptr : static_cast<char*>(start);
}

inline void unmap(char* start, int64_t nbytes) { munmap(start, nbytes); }

inline int64_t address_limit() {
  rlimit space, data;
  getrlimit(RLIMIT_AS, &space), getrlimit(RLIMIT_DATA, &data);
  return std::min<rlim_t>({space.rlim_cur, data.rlim_cur, INT64_MAX});
}

inline void prefer_huge_pages(char* start, int64_t nbytes) {
  madvise(start, nbytes, MADV_HUGEPAGE);
}

inline void discard(char* start, int64_t nbytes) { madvise(start, nbytes, MADV_DONTNEED); }

inline int64_t resident_bytes() {
  char text[128] = {};
  const int file = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
  long long pages = 0;
  if (read(file, text, sizeof(text) - 1) > 0) std::sscanf(text, "%*d %lld", &pages);
  return close(file), pages * page_bytes();
}

inline int64_t process_id() { return getpid(); }

inline int around_fork(void (*before)(), void (*in_parent)(), void (*in_child)()) {
  return pthread_atfork(before, in_parent, in_child);
}

constexpr std::string_view kConvention = "system-v";
constexpr KernelCaller kSystemVCaller = nullptr;

#endif

// For the kernels of a `Target.calling_convention`.
inline KernelCaller caller_for(std::string_view convention) {
  if (convention == kConvention) {
    return [](KernelFunction function, int64_t* block, char* tiles) { function(block, tiles); };
  }
  if (convention == "system-v") return kSystemVCaller;
  throw std::invalid_argument("this system cannot call a kernel by that convention");
}

struct Pages {
  char *first, *end;
  int64_t nbytes() const { return end - first; }  // negative if they lie within one page
};

// Those that lie wholly between two addresses.
inline Pages pages_within(const char* start, const char* end) {
  static const int64_t page = page_bytes();
  const auto down = [](int64_t address) { return reinterpret_cast<char*>(address / page * page); };
  return {down(reinterpret_cast<int64_t>(start) + page - 1), down(reinterpret_cast<int64_t>(end))};
}

}  // namespace eagerbackend::os

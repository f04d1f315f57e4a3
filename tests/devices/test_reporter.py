"""The C++ memory reporter, and its declarations that stand in for the drivers' headers."""

import shutil
import subprocess
from pathlib import Path

import pytest

import eagerbackend as eb
from eagerbackend._devices import reporter, vulkan_adapters
from tests.support import require_device, run_python

CUDA_CHECKS = """
#include <cuda.h>
template <typename T> struct Shape { using type = T; };
template <> struct Shape<CUresult> { using type = int; };
template <> struct Shape<CUcontext> { using type = void*; };
template <> struct Shape<CUcontext*> { using type = void**; };
template <typename R, typename... A> struct Shape<R(A...)> {
  using type = typename Shape<R>::type(typename Shape<A>::type...);
};
#define SAME(ours, theirs) \\
  static_assert(std::is_same_v<eagerbackend::reporter::cuda::ours, Shape<decltype(theirs)>::type>);
SAME(Init, cuInit) SAME(DeviceGet, cuDeviceGet) SAME(MemGetInfo, cuMemGetInfo_v2)
SAME(PrimaryCtxRetain, cuDevicePrimaryCtxRetain)
SAME(PrimaryCtxRelease, cuDevicePrimaryCtxRelease_v2)
SAME(CtxPushCurrent, cuCtxPushCurrent_v2) SAME(CtxPopCurrent, cuCtxPopCurrent_v2)
static_assert(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR == 75);
"""

VULKAN_CHECKS = """
#include <vulkan/vulkan.h>
using namespace eagerbackend::reporter::vulkan;
#define SAME(ours, theirs, tag) \\
  static_assert(sizeof(ours) == sizeof(theirs) && ours{}.type == VK_STRUCTURE_TYPE_##tag);
SAME(MemoryProperties, VkPhysicalDeviceMemoryProperties2, PHYSICAL_DEVICE_MEMORY_PROPERTIES_2)
SAME(MemoryBudget, VkPhysicalDeviceMemoryBudgetPropertiesEXT,
     PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT)
static_assert(sizeof(Extension) == sizeof(VkExtensionProperties));
static_assert(offsetof(MemoryProperties, heaps) ==
              offsetof(VkPhysicalDeviceMemoryProperties2, memoryProperties.memoryHeaps));
"""


def compile_beside(header, folder, checks):
    if not (folder / header).exists():
        pytest.skip(f"{header} is not installed")
    source = f'#include <type_traits>\n#include "{reporter.SOURCE}"\n{checks}'
    command = ["c++", "-std=c++17", "-fsyntax-only", f"-I{folder}", "-xc++", "-"]
    done = subprocess.run(command, input=source, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr


def test_cuda_prototypes_match_the_header():
    toolkit = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").resolve().parents[1]
    folder = next(
        (p for p in (toolkit, Path("/usr/local/cuda")) if (p / "include").exists()), toolkit
    )
    compile_beside("cuda.h", folder / "include", CUDA_CHECKS)


def test_vulkan_structures_match_the_header():
    compile_beside("vulkan/vulkan.h", Path("/usr/include"), VULKAN_CHECKS)


def test_the_vulkan_driver_reports_its_memory():
    info = eb.memory_info(require_device("vulkan"))
    assert info.driver_total >= 1 << 28
    assert info.driver_used is None or 0 <= info.driver_used <= info.driver_total
    absent = vulkan_adapters.adapters()[0]._replace(uuid=b"\xff" * 16)
    assert vulkan_adapters.driver_memory(absent) == (None, None)
    assert eb.memory_info("cpu").driver_total is None


def test_without_a_compiler_the_figures_are_the_same(tmp_path):
    expected = eb.memory_info(require_device("vulkan")).driver_total
    code = "print(eb.memory_info('vulkan').driver_total)"
    done = run_python(code=code, CXX=tmp_path / "absent", TORCH_EXTENSIONS_DIR=tmp_path)
    assert (done.stdout, done.stderr) == (f"{expected}\n", "")

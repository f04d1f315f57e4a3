"""The runtime's and Python's declarations of the drivers' interfaces, against their headers."""

import ctypes
import re
import subprocess
from pathlib import Path

import pytest

from eagerbackend._devices import vulkan_abilities, vulkan_structures
from tests import drivers
from tests.support import ROOT

SOURCES = ROOT / "csrc/runtime/gpu"
# A function is declared well enough if its parameters have the sizes of the real ones.
SAME_FUNCTION = """
template <typename... Ours, typename Result, typename... Theirs>
constexpr bool same(const eagerbackend::Unchecked<Ours...>*, Result (*)(Theirs...)) {
  return ((sizeof(Ours) == sizeof(Theirs)) && ...);
}
template <typename... Ours, typename Result, typename... Theirs>
constexpr bool same(const eagerbackend::Checked<Ours...>*, Result (*)(Theirs...)) {
  return sizeof(Result) == sizeof(int) && ((sizeof(Ours) == sizeof(Theirs)) && ...);
}
"""
VULKAN_CONSTANTS = {
    "kTransferUsage": "VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT",
    "kStorageUsage": "VK_BUFFER_USAGE_STORAGE_BUFFER_BIT",
    "kStorageBuffer": "VK_DESCRIPTOR_TYPE_STORAGE_BUFFER",
    "kFullSubgroups": "VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT",
    "kComputeShader": "VK_SHADER_STAGE_COMPUTE_BIT",
    "kComputeBindPoint": "VK_PIPELINE_BIND_POINT_COMPUTE",
    "kOneTime": "VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT",
    "kSimultaneous": "VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT",
    "kDeviceStages": "VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT",
    "kHostStage": "VK_PIPELINE_STAGE_HOST_BIT",
    "kDeviceWrites": "VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT",
    "kDeviceReads": "VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_TRANSFER_READ_BIT",
    "kHostReads": "VK_ACCESS_HOST_READ_BIT",
    "kNoHostMemory": "VK_ERROR_OUT_OF_HOST_MEMORY",
    "kNoDeviceMemory": "VK_ERROR_OUT_OF_DEVICE_MEMORY",
    "kTooManyObjects": "VK_ERROR_TOO_MANY_OBJECTS",
}
PYTHON_CONSTANTS = {
    "_COMPUTE_STAGE": "VK_SHADER_STAGE_COMPUTE_BIT",
    "_BASIC_AND_SHUFFLE": "VK_SUBGROUP_FEATURE_BASIC_BIT | VK_SUBGROUP_FEATURE_SHUFFLE_BIT",
    "_SUBGROUP_SCOPE": "VK_SCOPE_SUBGROUP_KHR",
    "_NO_INDEPENDENCE": "VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE",
    "_F16": "VK_COMPONENT_TYPE_FLOAT16_KHR",
    "_BF16": "VK_COMPONENT_TYPE_BFLOAT16_KHR",
    "_F32": "VK_COMPONENT_TYPE_FLOAT32_KHR",
    "_I8": "VK_COMPONENT_TYPE_SINT8_KHR",
    "_I32": "VK_COMPONENT_TYPE_SINT32_KHR",
}


def check(ours, header, namespace, conditions):
    if not header.exists():
        pytest.skip(f"{header} is not installed")
    functions = re.findall(r'(\w+)\{\s*find,\s*"(\w+)"', (SOURCES / ours).read_text())
    assert len(functions) > 20
    same = "same((decltype(Driver::{})*)nullptr, (decltype(&{}))nullptr)"
    conditions = [*conditions, *(same.format(*pair) for pair in functions)]
    source = f'#include "{SOURCES / ours}"\n#include "{header}"\n{SAME_FUNCTION}'
    source += f"using namespace eagerbackend::{namespace};\n"
    source += "".join(f"static_assert({condition});\n" for condition in conditions)
    command = ["c++", "-std=c++20", "-fsyntax-only", "-I", header.parents[1], "-xc++", "-"]
    done = subprocess.run(command, input=source, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr


def same_layout(ours, fields, theirs, header):
    """Fields correspond by their order."""
    body = re.search(rf"\{{([^{{}}]*)\}} {theirs};", header)[1]
    their_fields = re.findall(r"(\w+);", re.sub(r"/\*.*?\*/", "", body))
    yield f"sizeof({ours}) == sizeof({theirs})"
    for our, their in zip(fields, their_fields, strict=True):
        yield f"offsetof({ours}, {our}) == offsetof({theirs}, {their})"
        yield f"sizeof({ours}::{our}) == sizeof({theirs}::{their})"


def fields_in(declarations):
    return re.findall(r"(\w+)[,;]", declarations + ";")


def tag_of(name):
    return "VK_STRUCTURE_TYPE" + re.sub(r"(KHR|AMD|NV|SM|Bfloat16|[A-Z\d])", r"_\1", name).upper()


def test_vulkan():
    header = drivers.installed(drivers.CONDA / "include/vulkan/vulkan_core.h")
    text, ours = header.read_text(), (SOURCES / "vulkan_api.h").read_text()

    def conditions():
        for name, fields in re.findall(r"^STRUCTURE\((\w+), \d+, ([^)]*)", ours, re.M):
            yield from same_layout(name, ["type", "next", *fields_in(fields)], f"Vk{name}", text)
            yield f"{name}{{}}.type == {tag_of(name)}"
        for name, fields in re.findall(r"^struct (\w+) \{ (.*) \};", ours, re.M):
            yield from same_layout(name, fields_in(fields), f"Vk{name}", text)
        yield from (f"{name} == ({value})" for name, value in VULKAN_CONSTANTS.items())
        for name, (tag, size, extension) in vulkan_structures.STRUCTURES.items():
            assert not extension or f'"{extension}"' in text
            yield f"sizeof(VkPhysicalDevice{name}) == {size}"
            yield f"{tag_of('PhysicalDevice' + name)} == {tag}"
        for field, (name, offset) in vulkan_structures.FIELDS.items():
            inner = "properties.limits." if field.startswith("max") else "properties."
            path = {"Features2": "features.", "Properties2": inner}.get(name, "") + field
            yield f"offsetof(VkPhysicalDevice{name}, {path}) == {offset}"
        memory, theirs = vulkan_structures.Memory, "VkPhysicalDeviceMemoryProperties"
        yield f"offsetof({theirs}, memoryHeaps) == {memory.heaps.offset}"
        yield f"sizeof({theirs}) == {ctypes.sizeof(memory)}"
        shape, theirs = vulkan_structures.MatrixShape, "VkCooperativeMatrixPropertiesKHR"
        yield f"{tag_of(theirs[2:])} == {shape.TYPE} && sizeof({theirs}) == {ctypes.sizeof(shape)}"
        for own, field in (
            (shape.sizes, "MSize"),
            (shape.components, "AType"),
            (shape.scope, "scope"),
        ):
            yield f"offsetof({theirs}, {field}) == {own.offset}"
        yield f"sizeof(VkExtensionProperties) == {ctypes.sizeof(vulkan_structures.Extension)}"
        for name, value in PYTHON_CONSTANTS.items():
            yield f"{getattr(vulkan_abilities, name)} == ({value})"

    check("vulkan_api.h", header, "vulkan", conditions())


def test_cuda():
    header = Path("/usr/local/cuda/include/cuda.h")

    def conditions():
        fields = re.search(r"struct KernelNodeParams \{([^}]*)", (SOURCES / "cuda.h").read_text())
        theirs = "CUDA_KERNEL_NODE_PARAMS_v1"
        yield from same_layout(
            "KernelNodeParams",
            fields_in(re.sub(r" = \d+", "", fields[1])),
            theirs,
            header.read_text(),
        )
        yield "Arguments::kBlock == CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT"
        yield "Arguments::kBlockSize == CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT"

    check("cuda.h", header, "cuda", conditions())

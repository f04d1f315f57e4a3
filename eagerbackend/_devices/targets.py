"""The target of each kind of device."""

import functools
from collections.abc import Iterable

import torch

from eagerbackend._core import system
from eagerbackend._core.kernel import EXACT_HALVES, GPU_WORKGROUP_BYTES, KEEPS_NAN
from eagerbackend._core.target import CUDA_MATRIX_UNITS, MatrixUnit, Target

ALL_TYPES = ("f64", "i16", "i64", "i8")
# Some tenths of a second on a small GPU. A display's watchdog resets it after about two seconds.
MOST_WORK = 1 << 35
# By compute capability. The driver compiles older PTX for a newer GPU when it loads it.
CUDA_ARCHITECTURES = {8: "sm_80", 7: "sm_70", 6: "sm_60"}
_VECTORS_FROM = 1 << 16
_SOFTWARE_PASSES = 65535  # lavapipe silently ends a thread's loops after so many
_X86_V2 = ("cx16", "lahf_lm", "pni", "popcnt", "sse4_1", "sse4_2", "ssse3")
_X86_V3 = (*_X86_V2, "abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "xsave")
_X86_V4 = (*_X86_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")
_ARM_V8 = ("asimd", "fp")
_LEVELS = {
    "x86-64-v2": _X86_V2, "x86-64-v3": _X86_V3, "x86-64-v4": _X86_V4,
    "armv8": _ARM_V8, "armv8.2-dotprod": (*_ARM_V8, "asimddp", "atomics"),
}  # fmt: skip


def cpu(arch: str, features: Iterable[str], processor: str = "") -> Target:
    target = Target("cpu", arch, tuple(sorted(features)), processor=processor)
    if target.is_arm:
        return target._replace(vector_registers=32)
    if "avx512f" in target.features:
        return target._replace(vector_bytes=64, vector_registers=32)
    return target._replace(vector_bytes=32) if "avx" in target.features else target


@functools.cache
def host() -> Target:
    """It names this processor, since a cache folder may be shared by machines."""
    features, model = system.processor(torch.cpu.get_capabilities)
    every_arm_has = _ARM_V8 if system.ARCHITECTURE == "aarch64" else ()
    return cpu(system.ARCHITECTURE, {*features, *every_arm_has}, model)


def reference() -> Target:
    """It is given the kernels that `cpu` would be."""
    features, model = host().features, host().processor
    target = Target("refbackend", "llvm-dialect", features, processor=model, vector_bytes=8)
    return target._replace(calling_convention=system.CALLING_CONVENTION)


def vulkan(
    features: Iterable[str], *, buffer_range: int = 1 << 31, bindings: int = 16, is_hardware: bool
) -> Target:
    """One binding is the parameter block."""
    target = Target(
        "vulkan",
        "spirv",
        tuple(sorted(features)),
        most_buffers=min(bindings, 16) - 1,
        largest_buffer=min(buffer_range, 2**31 - 1) // 256 * 256,
        vectors_from=_VECTORS_FROM,
        most_work=MOST_WORK,
        vector_registers=256,
        workgroup_bytes=GPU_WORKGROUP_BYTES,
    )
    return target if is_hardware else target._replace(most_passes=_SOFTWARE_PASSES)


def cuda(arch: str, *, has_watchdog: bool) -> Target:
    target = Target("cuda", arch, ALL_TYPES, 24, 1 << 40, 1 << 30, _VECTORS_FROM)
    target = target._replace(vector_registers=255, workgroup_bytes=48 << 10, subgroup_size=32)
    if target.compute_capability >= 80:  # the memory is the least that such a GPU has
        target = target._replace(workgroup_bytes=99 << 10, matrix_units=CUDA_MATRIX_UNITS)
    return target._replace(most_work=MOST_WORK) if has_watchdog else target


def _with_matrix_units(arch: str, workgroup_bytes: int, byte_depth: int) -> Target:
    units = MatrixUnit("f16", 16, 16, 16), MatrixUnit("i8", 16, 16, byte_depth)
    return vulkan((*ALL_TYPES, KEEPS_NAN, EXACT_HALVES), is_hardware=True)._replace(
        arch=arch, workgroup_bytes=workgroup_bytes, subgroup_size=32, matrix_units=units
    )


def named() -> dict[str, Target]:
    """Those that a bundle can be recorded for."""
    architectures = {"cuda": "sm_80"} | {arch: arch for arch in CUDA_ARCHITECTURES.values()}
    return {
        "cpu": host(),
        **{name: cpu(name, flags) for name, flags in _LEVELS.items()},
        "vulkan": vulkan((*ALL_TYPES, KEEPS_NAN), is_hardware=True),
        "rdna3": _with_matrix_units("rdna3", 64 << 10, 16),
        "rtx": _with_matrix_units("rtx", 48 << 10, 32),
        **{name: cuda(arch, has_watchdog=True) for name, arch in architectures.items()},
    }

"""A stand-in for a device that need not be present, on which a script's kernels are collected."""

from eagerbackend._core.errors import DeviceError
from eagerbackend._core.kernel import KEEPS_NAN, Kernel, Target
from eagerbackend._devices import cpu, cuda, vulkan
from eagerbackend._devices.device import Launcher
from eagerbackend._devices.gpu import GpuDevice
from eagerbackend._devices.host import HostDevice

_X86_V2 = ("cx16", "lahf_lm", "pni", "popcnt", "sse4_1", "sse4_2", "ssse3")
_X86_V3 = (*_X86_V2, "abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "xsave")
_X86_V4 = (*_X86_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")


def targets() -> dict[str, Target]:
    levels = {"x86-64-v2": _X86_V2, "x86-64-v3": _X86_V3, "x86-64-v4": _X86_V4}
    architectures = {"cuda": "sm_80"} | {arch: arch for arch in cuda.ARCHITECTURES.values()}
    return {
        "cpu": cpu.host_target(),
        **{name: Target("cpu", name, flags) for name, flags in levels.items()},
        "vulkan": Target("vulkan", "spirv", (*cuda.ALL_TYPES, KEEPS_NAN)),
        **{name: Target("cuda", arch, cuda.ALL_TYPES) for name, arch in architectures.items()},
    }


class BundlingDevice(HostDevice):
    """It plans as its target would and notes each kernel; native torch computes the values."""

    _is_hardware = True
    _largest_buffer = GpuDevice._largest_buffer

    def __init__(self, name: str) -> None:
        if (target := targets().get(name.strip().lower())) is None:
            raise DeviceError(f"unknown target {name!r}: choose from {', '.join(targets())}")
        super().__init__(target.backend, 0)
        self._target, self._is_host = target, not target.is_gpu
        self._vectors_from = GpuDevice._vectors_from if target.is_gpu else None
        limits = {"vulkan": vulkan.MOST_BUFFERS, "cuda": cuda.MOST_BUFFERS}
        self._most_buffers = limits.get(target.backend, self._most_buffers)
        if target.backend == "cuda":
            self._largest_buffer = cuda.CudaDevice._largest_buffer
            self._wide_from = cuda.CudaDevice._wide_from
        self._collected = {}

    def _load(self, binary: bytes, kernel: Kernel) -> Launcher:
        raise DeviceError("no kernel runs while a bundle is recorded")

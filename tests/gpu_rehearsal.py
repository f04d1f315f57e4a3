"""Asks for each kernel that `tests.gpu_check` can: a script for `eagerbackend bundle`."""

import ctypes
import sys
import warnings
from itertools import product

import eagerbackend as eb
from benchmarks import gpu, kernels
from eagerbackend._cli import check as command
from eagerbackend._core import runtime
from eagerbackend._devices import registry
from eagerbackend._devices.bundling import BundlingDevice
from tests import gpu_check


class IdleDevice(BundlingDevice):
    """Its kernels do nothing. Which are needed depends on sizes and on the number of steps, so
    timed work is rehearsed in full, and native torch would take hours to compute that."""

    def __init__(self, target, collected):
        super().__init__(target)
        self.collected, self._loaded = None, collected

    def load(self, binary, kernel):
        self._loaded.setdefault(kernel, "rehearsed")
        return runtime.host_code(ctypes.cast(ctypes.CDLL(None).getpid, ctypes.c_void_p).value, None)


def rehearse_timed_parts(device, quick):
    elements, sides = gpu_check.RATE_SIZES[quick]
    for side in sides:  # where the check stops depends on the GPU's speed
        command.rates(device, elements, [side])
    groups = product(gpu_check.GROUP_SIZES[quick], kernels.GROUPS.items(), (True, False))
    for size, (function, (kinds, _)), fuse in groups:
        kernels.contestant(function, kinds, kernels.SIDES[size], device, fuse=fuse).run(3)
    sizes = gpu_check.CASE_SIZES[quick]
    for case in gpu.cases(sizes):
        gpu.measure_ours(case, device, sizes.steps)


def main(target, *flags):
    """A full folder serves a quick check too."""
    recorder = registry.resolve(target)
    idle = IdleDevice(target, recorder.collected)
    warnings.filterwarnings("ignore", gpu_check.MANY_COMPILES)
    eb.set_backend(None)
    eb.configure(strict=True)
    for quick in [True] if "--quick" in flags else [True, False]:
        for part in (gpu_check.parity, gpu_check.models, gpu_check.layers):
            part(recorder, quick)
        rehearse_timed_parts(idle, quick)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Asks for each kernel that `tests.gpu_check` can: a script for `eagerbackend bundle`."""

import sys
import warnings
from itertools import product
from pathlib import Path

import eagerbackend as eb
from benchmarks import gpu, gpu_programs, kernels
from benchmarks.idle_gpu import IdleDevice
from eagerbackend._cli import check as command
from tests import gpu_check


def rehearse_timed_parts(device, quick):
    """In full, since the kernels depend on sizes and on the number of steps."""
    elements, sides = gpu_check.RATE_SIZES[quick]
    for side in sides:  # where the check stops depends on the GPU's speed
        command.rates(device, elements, [side])
    groups = product(gpu_check.GROUP_SIZES[quick], kernels.GROUPS.items(), (True, False))
    for size, (function, (kinds, _)), fuse in groups:
        kernels.contestant(function, kinds, kernels.SIDES[size], device, fuse=fuse).run(3)
    sizes = gpu_check.CASE_SIZES[quick]
    for case in gpu.cases(sizes):
        gpu.measure_ours(case, device, sizes.steps)


def rehearse_programs(device, models, quick):
    """With true values, which decide their ops."""
    with gpu_programs.models_from(models):
        for case in gpu_programs.cases(quick=quick):
            gpu.measure_ours(case, device, gpu_check.PROGRAM_STEPS[quick])


def main(target, models, *flags):
    """A full folder serves a quick check too."""
    recorder = eb.get_backend()
    idle = IdleDevice(target, recorder.collected)
    warnings.filterwarnings("ignore", gpu_check.MANY_COMPILES)
    eb.set_backend(None)
    eb.configure(strict=True)
    for quick in [True] if "--quick" in flags else [True, False]:
        for part in (gpu_check.parity, gpu_check.models, gpu_check.layers):
            part(recorder, gpu_check.Pace(quick))
        rehearse_timed_parts(idle, quick)
        rehearse_programs(recorder, Path(models), quick)


if __name__ == "__main__":
    main(*sys.argv[1:])

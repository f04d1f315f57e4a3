"""Checks each hardware GPU: parity, models, the memory reporter and speed.

It needs neither pytest nor, with a bundle, the compilers. `--prepare` makes a folder that runs it
on a machine that has only Python, torch and numpy.
"""

import argparse
import sys
import sysconfig
import time
import traceback
import warnings
from pathlib import Path

import torch

import eagerbackend as eb
from benchmarks import gpu, kernels, report
from eagerbackend._cli import check as command
from eagerbackend._compiler import extension
from eagerbackend._devices import registry
from tests import gpu_folder, resident_models
from tests.op_table import CASES, ordinary_operands

MANY_COMPILES = "this line has made eagerbackend compile"  # one line runs all the cases
# By whether the check is quick.
RATE_SIZES = {False: (command.ELEMENTS, command.SIDES), True: (1 << 12, (32,))}
GROUP_SIZES = {False: ["1M", "16M"], True: ["100"]}
CASE_SIZES = {False: gpu.FULL, True: gpu.QUICK}


def parity(device, quick):
    cases = list(CASES.values())[:: 20 if quick else 1]
    dtypes = torch.float32, torch.float16, torch.int64
    calls = [
        (c.function, ordinary_operands(c, d, 1024)) for c in cases for d in dtypes if d in c.dtypes
    ]
    results = [function(*(eb.Tensor(x, device) for x in xs)) for function, xs in calls]
    eb.synchronize()
    for (function, xs), result in zip(calls, results, strict=True):
        actual = (
            tuple(map(eb.to_torch, result)) if isinstance(result, tuple) else eb.to_torch(result)
        )
        torch.testing.assert_close(actual, function(*xs), equal_nan=True)
    return f"{len(calls)} calls agree"


def models(device, quick):
    for build in resident_models.MODELS.values():
        expected = resident_models.train(build)
        torch.testing.assert_close(
            resident_models.train(build, device), expected, rtol=0, atol=1e-3
        )
    return "both match native losses"


def layers(device, quick):
    lines, passed = zip(*command.agreements(device), strict=True)
    assert all(passed), "; ".join(line for line in lines if not line.endswith("agrees"))
    return f"{len(lines)} programs agree, with their gradients"


def memory(device, quick):
    before = eb.memory_info(device)
    held = eb.Tensor(torch.zeros(1 << 24), device)
    during = eb.memory_info(device)
    assert during.allocated - before.allocated == held.nbytes
    return f"the driver reports {during.driver_used} of {during.driver_total} bytes"


def rates(device, quick):
    return "; ".join(command.rates(device, *RATE_SIZES[quick]))


def beside_cpu(device, quick):
    timing = {"rounds": 2, "seconds_a_turn": 0} if quick else {}
    rows = kernels.run(device, GROUP_SIZES[quick], with_inductor=False, **timing)
    print(report.kernels(rows))
    mean = report.mean_speed_up(rows[-len(kernels.GROUPS) :], "fused")
    return f"{mean:.2f}x native CPU eager at {rows[-1]['size']} elements"


def beside_cuda(device, quick):
    if not quick and not torch.cuda.is_available():
        return "left out, since this torch has no CUDA"
    failed = gpu.run(device, CASE_SIZES[quick])
    assert not failed, "; ".join(failed)
    return "all agree; see the table above"


PARTS = {p.__name__: p for p in (parity, models, layers, memory, rates, beside_cpu, beside_cuda)}


def outcome_of(part, device, quick):
    """A line, and whether the part passed: with no fallback, and no kernel missing or dropped."""
    started = time.perf_counter()
    with warnings.catch_warnings(record=True) as caught, eb.configure(strict=True):
        warnings.simplefilter("always", RuntimeWarning)
        warnings.filterwarnings("ignore", MANY_COMPILES)
        try:
            outcome, faults = part(device, quick), []
        except Exception as error:
            traceback.print_exc()
            faults = [error]
    for one in caught:
        warnings.showwarning(one.message, one.category, one.filename, one.lineno)
    faults += [one.message for one in caught if one.category is RuntimeWarning]
    if faults:
        outcome = f"FAILED: {' '.join(str(faults[0]).split())[:300] or repr(faults[0])}"
    return f"  {part.__name__}: {outcome} ({time.perf_counter() - started:.0f} s)", not faults


def check(device, parts, quick):
    """Lines, each with whether all is well."""
    bundle = gpu_folder.ROOT / f"{device.type}.ebundle"
    yield f"{device}: {device.name}, torch {torch.__version__}", True
    with eb.configure(bundle=bundle if bundle.exists() else None):
        for part in parts:
            yield outcome_of(PARTS[part], device, quick)


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu_check", description=__doc__)
    parser.add_argument("--device", help="this one, even if it is a software renderer")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--quick", action="store_true", help="fewer ops and tiny sizes")
    parser.add_argument("--prepare", type=Path, metavar="FOLDER")
    parser.add_argument(
        "--targets", nargs="+", choices=gpu_folder.TARGETS, default=gpu_folder.TARGETS
    )
    parser.add_argument(
        "--python", default=sysconfig.get_python_version(), help="the GPU machine's version"
    )
    return parser.parse_args()


def main():
    given = parse_arguments()
    if given.prepare:
        return gpu_folder.prepare(given.prepare, given.targets, given.python, given.quick)
    eb.set_backend(None)
    try:
        first = registry.resolve(given.device or "gpu")
    except eb.DeviceError as error:
        return str(error)
    devices = [first] if given.device else [d for d in eb.devices() if d.is_hardware]
    if bundled := {path.stem for path in gpu_folder.ROOT.glob("*.ebundle")}:
        devices = [device for device in devices if device.type in bundled]
        if not devices:
            return f"this folder has no kernels for {first}: prepare one with other --targets"
    try:
        with extension.building():  # or it would take over in the middle of a measurement
            print("Making sure that the matcher is built.", flush=True)
    except extension.BuildError as error:
        print(f"The matcher was not built, so each op costs the host more: {error}")
    outcomes = []
    for device in devices:
        for outcome in check(device, given.parts, given.quick):
            print(outcome[0], flush=True)  # now too, since the machine's time may run out
            outcomes.append(outcome)
    lines, passed = zip(*outcomes, strict=True)
    print("\nSummary", *lines, sep="\n")
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main())

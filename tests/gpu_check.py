"""Checks each hardware GPU: parity, models, the memory reporter and speed.

It needs neither pytest nor, with a bundle, the compilers. `--prepare` makes a folder that runs it
on a machine that has only Python, torch and numpy. All that it prints is also saved at once.
"""

import argparse
import contextlib
import math
import sys
import sysconfig
import time
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

import eagerbackend as eb
from benchmarks import gpu, gpu_programs, kernels, report
from eagerbackend._cli import check as command
from eagerbackend._compiler import extension
from eagerbackend._core.bundle import Bundle
from eagerbackend._devices import registry, targets
from tests import gpu_folder, resident_models
from tests.op_table import CASES, ordinary_operands

MANY_COMPILES = "this line has made eagerbackend compile"  # one line runs all the cases
# By whether the check is quick.
RATE_SIZES = {False: (command.ELEMENTS, command.SIDES), True: (1 << 12, (32,))}
GROUP_SIZES = {False: ["1M", "16M"], True: ["100"]}
CASE_SIZES = {False: gpu.FULL, True: gpu.QUICK}
PROGRAM_STEPS = {False: gpu_programs.STEPS, True: 3}
_LAST_CASE_SECONDS = 45


class Pace(NamedTuple):
    quick: bool
    until: float = math.inf  # the monotonic time after which nothing more is started


class Saved:
    """A stream whose text is also added to a file, so that a check that is cut off loses none."""

    def __init__(self, stream, path):
        self._stream, self._path = stream, path

    def write(self, text):
        with self._path.open("a", encoding="utf-8") as file:
            file.write(text)
        return self._stream.write(text)

    def __getattr__(self, name):
        return getattr(self._stream, name)


def parity(device, pace):
    cases = list(CASES.values())[:: 20 if pace.quick else 1]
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


def models(device, pace):
    for build in resident_models.MODELS.values():
        expected = resident_models.train(build)
        torch.testing.assert_close(
            resident_models.train(build, device), expected, rtol=0, atol=1e-3
        )
    return "both match native losses"


def layers(device, pace):
    lines, passed = zip(*command.agreements(device), strict=True)
    assert all(passed), "; ".join(line for line in lines if not line.endswith("agrees"))
    return f"{len(lines)} programs agree, with their gradients"


def memory(device, pace):
    before = eb.memory_info(device)
    held = eb.Tensor(torch.zeros(1 << 24), device)
    during = eb.memory_info(device)
    assert during.allocated - before.allocated == held.nbytes
    return f"the driver reports {during.driver_used} of {during.driver_total} bytes"


def rates(device, pace):
    return "; ".join(command.rates(device, *RATE_SIZES[pace.quick]))


def beside_cpu(device, pace):
    timing = {"rounds": 2, "seconds_a_turn": 0} if pace.quick else {}
    rows = kernels.run(device, GROUP_SIZES[pace.quick], with_inductor=False, **timing)
    print(report.kernels(rows))
    mean = report.mean_speed_up(rows[-len(kernels.GROUPS) :], "fused")
    return f"{mean:.2f}x native CPU eager at {rows[-1]['size']} elements"


def _table(device, cases, steps, pace):
    failed, late = gpu.run(device, cases, steps, pace.until)
    assert not failed, "; ".join(failed)
    return "all agree; see the table above" + f". No time was left for {'; '.join(late)}" * bool(
        late
    )


def beside_cuda(device, pace):
    if not pace.quick and not torch.cuda.is_available():
        return "left out, since this torch has no CUDA"
    return _table(device, gpu.cases(sizes := CASE_SIZES[pace.quick]), sizes.steps, pace)


def programs(device, pace):
    with gpu_programs.models_from(gpu_folder.ROOT / gpu_folder.MODELS):
        return _table(device, gpu_programs.cases(quick=pace.quick), PROGRAM_STEPS[pace.quick], pace)


IN_ORDER = parity, models, layers, memory, rates, beside_cuda, programs, beside_cpu
PARTS = {part.__name__: part for part in IN_ORDER}


def outcome_of(part, device, pace):
    """A line, and whether the part passed: with no fallback, and no kernel missing or dropped."""
    if (started := time.monotonic()) > pace.until:
        return f"  {part.__name__}: left out, since no time was left", True
    with warnings.catch_warnings(record=True) as caught, eb.configure(strict=True):
        warnings.simplefilter("always", RuntimeWarning)
        warnings.filterwarnings("ignore", MANY_COMPILES)
        try:
            outcome, faults = part(device, pace), []
        except Exception as error:
            print(traceback.format_exc())
            faults = [error]
    for one in caught:
        warnings.showwarning(one.message, one.category, one.filename, one.lineno)
    faults += [one.message for one in caught if one.category is RuntimeWarning]
    if faults:
        outcome = f"FAILED: {' '.join(str(faults[0]).split())[:300] or repr(faults[0])}"
    return f"  {part.__name__}: {outcome} ({time.monotonic() - started:.0f} s)", not faults


def bundle_for(device):
    """Of the folder's that fit it, the one that asks most of it."""
    bundles = map(Bundle, gpu_folder.ROOT.glob("*.ebundle"))
    fitting = [bundle for bundle in bundles if bundle.fits(device.target)]
    return max(fitting, key=lambda one: one.target.workgroup_bytes).path if fitting else None


def check(device, parts, pace):
    """Lines, each with whether all is well."""
    bundle = bundle_for(device)
    source = f", {bundle.name}" if bundle else ""
    yield f"{device}: {device.name}, torch {torch.__version__}{source}", True
    with eb.configure(bundle=bundle):
        for part in parts:
            yield outcome_of(PARTS[part], device, pace)


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu_check", description=__doc__)
    parser.add_argument("--device", help="this one, even if it is a software renderer")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--quick", action="store_true", help="fewer ops and tiny sizes")
    parser.add_argument("--minutes", type=float, default=10, help="what does not fit is left out")
    parser.add_argument(
        "--out", type=Path, default=gpu_folder.ROOT / "build/gpu-check.md", help="it is added to"
    )
    parser.add_argument("--prepare", type=Path, metavar="FOLDER")
    gpus = [name for name, target in targets.named().items() if target.is_gpu]
    parser.add_argument("--targets", nargs="+", choices=gpus, default=["cuda", "vulkan"])
    parser.add_argument(
        "--python", default=sysconfig.get_python_version(), help="the GPU machine's version"
    )
    return parser.parse_args()


def main():
    given = parse_arguments()
    if given.prepare:
        return gpu_folder.prepare(given.prepare, given.targets, given.python, given.quick)
    given.out.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.redirect_stdout(Saved(sys.stdout, given.out.absolute())):
        return check_all(given)


def check_all(given):
    pace = Pace(given.quick, time.monotonic() + 60 * given.minutes - _LAST_CASE_SECONDS)
    eb.set_backend(None)
    try:
        first = registry.resolve(given.device or "gpu")
    except eb.DeviceError as error:
        return str(error)
    devices = [first] if given.device else [d for d in eb.devices() if d.is_hardware]
    if any(gpu_folder.ROOT.glob("*.ebundle")):
        devices = [*filter(bundle_for, devices)]
        if not devices:
            return f"this folder has no kernels for {first}: prepare one with other --targets"
    try:
        with extension.building():  # or it would take over in the middle of a measurement
            print("Making sure that the matcher is built.", flush=True)
    except extension.BuildError as error:
        print(f"The matcher was not built, so each op costs the host more: {error}")
    outcomes = []
    for device in devices:
        for outcome in check(device, given.parts, pace):
            print(outcome[0], flush=True)  # now too, since the machine's time may run out
            outcomes.append(outcome)
    lines, passed = zip(*outcomes, strict=True)
    print("\nSummary", *lines, sep="\n")
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main())

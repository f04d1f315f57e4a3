"""Checks each hardware GPU within ten minutes: parity, two models, the memory reporter and speed.

It needs neither pytest nor, with a bundle, the compilers. `--prepare` makes a folder that runs it
on a machine that has only Python and torch.
"""

import argparse
import shutil
import subprocess
import sys
import time
import traceback
from itertools import product
from pathlib import Path

import torch

import eagerbackend as eb
from benchmarks import gpu, kernels, report
from eagerbackend._cli.check import report as check_report
from eagerbackend._devices import registry
from tests import resident_models
from tests.op_table import CASES, ordinary_operands

ROOT = Path(__file__).parents[1]
RUNNER = """#!/bin/sh
cd "$(dirname "$0")" || exit
for wheel in wheels/*.whl; do "${PYTHON:=python3}" -m zipfile -e "$wheel" unpacked; done
chmod -R +x unpacked
PATH="$PATH:$(echo "$PWD"/unpacked/ninja-*.data/scripts)" PYTHONPATH="$PWD/unpacked" \\
    exec "$PYTHON" -m tests.gpu_check "$@"
"""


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
    lines, passed = zip(*check_report(device), strict=True)
    print("\n".join(lines))
    assert all(passed), "see above"
    return "; ".join(line for line in lines if not line.endswith("agrees"))


def memory(device, quick):
    before = eb.memory_info(device)
    held = eb.Tensor(torch.zeros(1 << 24), device)
    during = eb.memory_info(device)
    assert during.allocated - before.allocated == held.nbytes
    return f"the driver reports {during.driver_used} of {during.driver_total} bytes"


def note_kernels(device, sizes):
    for size, (function, (kinds, _)), fuse in product(sizes, kernels.GROUPS.items(), (True, False)):
        kernels.contestant(function, kinds, kernels.SIDES[size], device, fuse=fuse).run()
    return "not timed"


def speed(device, quick):
    sizes = ["10K"] if quick else ["1M", "16M"]
    if device._collected is not None:
        return note_kernels(device, sizes)
    rows = kernels.run(device, sizes, with_inductor=False)
    print(report.kernels(rows))
    return f"{report.mean_speed_up(rows[-8:], 'fused'):.2f}x native CPU eager at {rows[-1]['size']}"


def beside_cuda(device, quick):
    if device._collected is None and not torch.cuda.is_available():
        return "left out, since this torch has no CUDA"
    failed = gpu.run(device)
    assert not failed, failed
    return "see the table above"


def check(device, quick):
    """One line for each part, and whether all of them passed."""
    if (bundle := ROOT / f"{device.type}.ebundle").exists():
        eb.configure(bundle=bundle)
    lines, passed = [f"{device}: {device.name}"], True
    for part in (
        parity,
        models,
        *[layers] * (not quick),
        memory,
        speed,
        *[beside_cuda] * (not quick),
    ):
        eb.reset_stats()
        started = time.perf_counter()
        try:
            outcome = part(device, quick)
            assert device._collected is not None or not eb.stats().fallback_ops, eb.stats()
        except Exception as error:
            traceback.print_exc()
            outcome, passed = f"FAILED: {str(error).strip()[:100]!r}", False
        lines.append(f"  {part.__name__}: {outcome} ({time.perf_counter() - started:.0f} s)")
    return lines, passed


def prepare(folder, targets, python, quick):
    folder.mkdir(parents=True)
    for name in ("eagerbackend", "csrc", "tests", "benchmarks"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for target in targets:
        bundle = ["bundle", "--target", target, "-o", folder.absolute() / f"{target}.ebundle"]
        script = ["-m", "tests.gpu_check", "--device", target, *["--quick"] * quick]
        subprocess.run(
            [sys.executable, "-m", "eagerbackend", *bundle, *script], cwd=ROOT, check=True
        )
    download = [
        "download",
        "--quiet",
        "--no-deps",
        "--only-binary=:all:",
        "--python-version",
        python,
    ]
    wheels = ["-c", ROOT / "constraints.txt", "iree-base-runtime", "ml_dtypes", "ninja"]
    subprocess.run(
        [sys.executable, "-m", "pip", *download, "-d", folder / "wheels", *wheels], check=True
    )
    (folder / "run").write_text(RUNNER)
    (folder / "run").chmod(0o755)
    size = sum(path.stat().st_size for path in folder.rglob("*"))
    print(f"{folder} takes {size / 2**20:.0f} MiB. On the GPU machine, start its `run`.")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu_check", description=__doc__)
    parser.add_argument("--device", help="this one, even if it is a software renderer")
    parser.add_argument("--quick", action="store_true", help="fewer ops and smaller sizes")
    parser.add_argument("--prepare", type=Path, metavar="FOLDER")
    parser.add_argument(
        "--targets", nargs="+", choices=("cuda", "vulkan"), default=["cuda", "vulkan"]
    )
    parser.add_argument("--python", default="3.12", help="the GPU machine's version")
    given = parser.parse_args()
    if given.prepare:
        return prepare(given.prepare, given.targets, given.python, given.quick)
    eb.set_backend(None)
    try:
        first = registry.resolve(given.device or "gpu")
    except eb.DeviceError as error:
        return str(error)
    hardware = [device for device in eb.devices() if device._is_hardware]
    reports = [check(device, given.quick) for device in ([first] if given.device else hardware)]
    print("\n".join(line for lines, _ in reports for line in lines))
    return not all(passed for _, passed in reports)


if __name__ == "__main__":
    sys.exit(main())

"""``eagerbackend compare``: a script on native torch and on the backend, each in a new process."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from eagerbackend._cli import outputs
from eagerbackend._core import system
from eagerbackend._core.options import DEVICE_VARIABLE
from eagerbackend._interop import inheritance, reports
from eagerbackend._report.table import columns
from eagerbackend._runtime.loading import STILL_COMPILING

_MOST_DIFFERENCES = 5


class _Outcome(NamedTuple):
    seconds: float
    peak_bytes: int
    status: int
    lines: list[str]


def _run(side: str, command: Sequence[str], variables: dict[str, str]) -> _Outcome:
    print(f"eagerbackend: running {side}", file=sys.stderr, flush=True)
    variables = {"PYTHONHASHSEED": "0"} | os.environ | {"PYTHONIOENCODING": "utf-8"} | variables
    started = time.perf_counter()
    with subprocess.Popen(
        command, env=variables, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    ) as child:
        printed, peak = system.output_and_peak(child)
    seconds, lines = time.perf_counter() - started, outputs.screen(printed.decode(errors="replace"))
    return _Outcome(seconds, peak, child.returncode, lines)


def compare(script: str, arguments: Sequence[str], *, is_module: bool, device: str) -> bool:
    """Prints the result, and returns whether both runs ended well and printed the same."""
    runner = sys.executable, "-P", str(Path(__file__).with_name("script.py"))
    work = "module" if is_module else "file", script, *arguments
    command = *runner, "true", *work
    inheritance.offer_to_children(DEVICE_VARIABLE, None)
    native = _run("on native torch", command, {})
    folder = reports.start_collecting()
    try:
        ours = _run(f"on {device}", command, {DEVICE_VARIABLE: device})
    finally:
        has_seen_ops, stats = reports.collect(folder)

    rows = [("", "Time", "Peak memory", "Exit status")]
    for name, run in (("native", native), (device, ours)):
        rows.append(
            (name, f"{run.seconds:,.2f} s", f"{run.peak_bytes >> 20:,} MiB", f"{run.status}")
        )
    print(columns(rows), end="\n\n")
    if has_failed := bool(native.status or ours.status):
        print("The script failed, so the times say nothing of its speed.")
    else:
        print(f"Speed-up: {native.seconds / ours.seconds:.2f}x, start-up included.")
    if not has_seen_ops:
        print("No torch op was seen on the backend.")
    if stats.compiles or STILL_COMPILING in stats.fallback_reasons.values():
        print(f"{stats.compiles:,} kernels were not in the cache, so a later run may be faster.")
    differing = outputs.differences(native.lines, ours.lines)
    if not has_failed and any(one.native and one.ours and not one.is_noise for one in differing):
        sys.stdout.flush()
        side = "on native torch again, to see which of its output changes by itself"
        again = _run(side, [*runner, "skewed", *work], {})
        differing = outputs.differences(native.lines, ours.lines, again.lines)
    return _print_agreement(native.lines, ours.lines, differing, device) and not has_failed


def _print_agreement(
    native: list[str], ours: list[str], differing: list[outputs.Difference], device: str
) -> bool:
    faults = [one for one in differing if not one.is_noise]
    noise = [one for one in differing if one.is_noise]
    count = max(len(native), len(ours))
    if noise:
        print(
            "Times, rates, memory figures and what changes between two native runs were not "
            f"compared, in {len(noise):,} of {count:,} lines:"
        )
        _print_pairs(noise, device)
    if faults:
        print(f"The output differs in {len(faults):,} of {count:,} lines:")
        _print_pairs(faults, device)
    elif not native:
        print("Neither run printed anything, so their results were not compared.")
    elif native == ours:
        print("The output agrees: it is the same.")
    else:
        closeness = f"to {outputs.TOLERANCE:.1%} or the last digit of each number"
        print(f"The output agrees{' otherwise' * bool(noise)}, {closeness}.")
    return not faults


def _print_pairs(differing: list[outputs.Difference], device: str) -> None:
    for one in differing[:_MOST_DIFFERENCES]:
        for name, line in (("native", one.native), (device, one.ours)):
            shown = "(no such line)" if line is None else line
            print(f"  {name:>{max(len(device), 6)}}: {shown:.200}")

"""A tally in words and figures, for the table and the page alike."""

import linecache
from pathlib import Path
from typing import NamedTuple

from eagerbackend._core import timeline
from eagerbackend._report.bandwidth import bandwidth_of
from eagerbackend._report.remedies import remedy_for
from eagerbackend._report.tally import KINDS, Cause, Cost, KernelUse, Line, Tally

TIME_HEADER = "Time in", "Time", "Share", "Count"
KERNEL_HEADER = "Hottest kernels", "Over", "Time", "Launches", "Rate", "Of the bandwidth"
_UNCOUNTED = timeline.COMPILING, timeline.RECORDING
_MOST_NAMES = 3


class Finding(NamedTuple):
    kind: str
    place: str
    source: str
    times: int
    time: str
    reason: str
    remedy: str


def duration(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms"


def times(tally: Tally, total: float) -> list[tuple[str, ...]]:
    counts = {name: f"{n:,}" for name, n in tally.counts.items() if name not in _UNCOUNTED}
    rest = {"other code": max(total - sum(tally.seconds.values()), 0)}
    return [
        (name, duration(seconds), f"{seconds / total:.0%}", counts.get(name, ""))
        for name, seconds in (tally.seconds | rest).items()
    ]


def findings(tally: Tally, most_of_a_kind: int) -> list[Finding]:
    ranked = sorted(tally.causes.items(), key=lambda item: -item[1].seconds)
    return [
        _finding(*item)
        for kind in KINDS
        for item in [item for item in ranked if item[0].kind == kind][:most_of_a_kind]
    ]


def _finding(cause: Cause, cost: Cost) -> Finding:
    place = _place(cause.line) if cause.line else "no line of Python"
    place += f", in {Path(cause.inside.file).name}:{cause.inside.number}" if cause.inside else ""
    source = linecache.getline(*cause.line).strip() if cause.line else ""
    names = [name for name, _ in cost.names.most_common() if name]
    listed = ", ".join(names[:_MOST_NAMES] + ["..."] * (len(names) > _MOST_NAMES))
    why = f"{cause.reason} ({listed})" if names else cause.reason
    time = duration(cost.seconds)
    return Finding(cause.kind, place, source, cost.count, time, why, remedy_for(cause))


def _place(line: Line) -> str:
    path, here = Path(line.file), Path.cwd()
    return f"{path.relative_to(here) if path.is_relative_to(here) else path}:{line.number}"


def hottest(tally: Tally, most: int) -> list[tuple[str, ...]]:
    ranked = sorted(tally.kernels.values(), key=lambda use: -use.seconds)
    return [_kernel_row(use) for use in ranked[:most]]


def _kernel_row(use: KernelUse) -> tuple[str, ...]:
    moved, most = use.nbytes / use.seconds, bandwidth_of(use.device)
    rate = f"{moved / 1e9:,.1f} GB/s"
    rate += f", {use.operations / use.seconds / 1e9:,.1f} GFLOP/s" if use.operations else ""
    box = " x ".join(str(size) for size in use.sizes if size != 1) or "1"
    share = f"{moved / most:.0%} of {most / 1e9:,.1f} GB/s"
    return use.label, box, duration(use.seconds), f"{use.launches:,}", rate, share

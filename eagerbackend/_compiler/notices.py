"""Tells the user about compiles: why each one happens, that one is being waited for, and that a
loop keeps causing them."""

import concurrent.futures
import math
import time
import warnings
from collections import Counter
from collections.abc import Collection
from concurrent.futures import Future
from typing import Any

from eagerbackend._compiler import progress
from eagerbackend._core import timeline
from eagerbackend._core.caches import Cache
from eagerbackend._core.caller import users_frame
from eagerbackend._core.interrupts import uninterrupted
from eagerbackend._core.kernel import Kernel
from eagerbackend._core.stats import counters, log
from eagerbackend._core.target import Target

FIRST_TIME = "these ops are new"
PATIENCE_SECONDS = 0.5
_POLL_SECONDS = 0.05
_TOO_MANY = 40
_MOST_REMEMBERED = 1024
_ASPECTS = {
    "buffers": "dtypes or number of tensors",
    "scalars": "scalar arguments",
    "reduced": "rank or reduced dimensions",
    "split": "length of reduction",
    "accesses": "strides or broadcasting",
    "stores": "results to keep",
    "nodes": "arithmetic",
}

_latest = Cache[Kernel](_MOST_REMEMBERED)
_compiles_at = Counter[tuple[str, int]]()
_warned = False


def log_cause(kernel: Kernel, label: str, target: Target) -> None:
    earlier = _latest.get((label, target))
    changed = (
        text for name, text in _ASPECTS.items() if getattr(kernel, name) != getattr(earlier, name)
    )
    cause = f"new {next(changed, 'cache')}" if earlier else FIRST_TIME
    log.info("compiling %s for %s: %s", label, target.backend, cause)
    for listener in timeline.listeners:
        listener.compiles(label, cause)
    _latest.add((label, target), kernel)


def watch_for_loops() -> None:
    global _warned
    frame = None if _warned else users_frame()
    if frame is None:
        return
    place = frame.f_code.co_filename, frame.f_lineno
    _compiles_at[place] += 1
    if _compiles_at[place] >= _TOO_MANY:
        _warned = True
        message = (
            f"this line has made eagerbackend compile {_TOO_MANY} times, probably because the ops "
            'before it differ on each pass. The "eagerbackend" logger gives each cause at INFO.'
        )
        warnings.warn_explicit(message, RuntimeWarning, *place)


def wait(jobs: Collection[Future[Any]], most_seconds: float = math.inf) -> None:
    """A program's start is many short waits, which are shown once they add up to a long one."""
    started = time.monotonic()
    with progress.shown() as show:
        while (left := _unfinished(jobs)) and (waited := time.monotonic() - started) < most_seconds:
            if (total := counters.compile_seconds + waited) > PATIENCE_SECONDS:
                done = f"{len(jobs) - left} of {len(jobs)} kernels done"
                show(f"compiling, {done} ({total:.0f} s in all; they are cached for later runs)")


def _unfinished(jobs: Collection[Future[Any]]) -> int:
    """After a short wait, since Ctrl-C inside one could leave a future locked."""
    with uninterrupted:
        return len(concurrent.futures.wait(jobs, _POLL_SECONDS).not_done)

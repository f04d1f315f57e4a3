"""Runs a script as Python would. As a program, it is each side of ``eagerbackend compare``, so it
imports nothing of the package unless the backend is asked for."""

import importlib
import itertools
import os
import random
import runpy
import sys
import time
import types
import zipfile
from collections.abc import Callable
from pathlib import Path


def execute(script: str, arguments: list[str], *, is_module: bool) -> None:
    """As ``python script.py`` or ``python -m module`` would."""
    sys.argv = [script, *arguments]
    if is_module:
        sys.path[0] = os.getcwd()
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    elif os.path.isdir(script) or zipfile.is_zipfile(script):
        runpy.run_path(script, run_name="__main__")
    else:  # `run_path` would leave `__file__` relative, and take the module away at the end
        path = Path(script).absolute()
        sys.path[0] = str(path.resolve().parent)
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        main.__file__ = str(path)
        exec(compile(path.read_bytes(), path, "exec"), vars(main))


class _SkewedClock:
    """It runs fast and jumps at each reading, so that what a script prints of it changes, however
    coarsely that is rounded. The standard library's timeouts get the true time."""

    _GAIN, _JUMP_SECONDS = 0.5, 1.37

    def __init__(self, read: Callable[[], float], ticks_a_second: int) -> None:
        self._read, self._start = read, read()
        self._jumps = itertools.count(step=self._JUMP_SECONDS * ticks_a_second)

    def __call__(self) -> float:
        now, caller = self._read(), sys._getframe(1).f_globals.get("__name__", "")
        if caller != "timeit" and caller.partition(".")[0] in sys.stdlib_module_names:
            return now
        return now + type(now)((now - self._start) * self._GAIN + next(self._jumps))


def _skew_clocks() -> None:
    for name in ("time", "perf_counter", "monotonic", "process_time"):
        setattr(time, name, _SkewedClock(getattr(time, name), 1))
        setattr(time, f"{name}_ns", _SkewedClock(getattr(time, f"{name}_ns"), 10**9))
    sys.modules.pop("timeit", None)  # it has taken its clock already


def _execute_seeded(clock: str, kind: str, script: str, *arguments: str) -> None:
    import numpy
    import torch

    for seed in (random.seed, numpy.random.seed, torch.manual_seed):
        seed(0)
    if "EAGERBACKEND_DEVICE" in os.environ:
        importlib.import_module("eagerbackend")
    if clock == "skewed":
        _skew_clocks()
    sys.path.insert(0, os.getcwd())  # the place that `-P` left empty
    execute(script, list(arguments), is_module=kind == "module")


if __name__ == "__main__":
    _execute_seeded(*sys.argv[1:])

"""The OpenMP that torch uses, whose threads also run our launches: they are awake already."""

import ctypes
import functools
import os
from pathlib import Path
from typing import Any

import torch

_PAUSE_SOFT = 1
_lost_threads = _keeps_threads = False


@functools.cache
def _function(name: str) -> Any:
    try:
        return ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))[name]
    except (OSError, AttributeError):
        return None


def thread_count() -> int:
    return 1 if _lost_threads or not _function("GOMP_parallel") else torch.get_num_threads()


def run_on_all_threads(function_address: int, argument: Any) -> None:
    _function("GOMP_parallel")(ctypes.c_void_p(function_address), argument, thread_count(), 0)


def addresses() -> list[int]:
    """For the C++ module: what starts a team, and what numbers its threads. Zero means neither."""
    names = "GOMP_parallel", "omp_get_thread_num"
    found: Any = (None if _lost_threads else _function(name) for name in names)
    return [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in found]


def _before_fork() -> None:
    """A child would wait for ever for this thread's team. Once that is ended, each starts anew."""
    global _keeps_threads
    pause = _function("omp_pause_resource_all")
    _keeps_threads = pause is None or pause(_PAUSE_SOFT) != 0


def _in_child() -> None:
    global _lost_threads
    _lost_threads |= _keeps_threads


@functools.cache
def survive_forks() -> None:
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)

"""The OpenMP that torch uses, whose threads also run our launches: they are awake already."""

import ctypes
import functools
import os
from pathlib import Path
from typing import Any

import torch

from eagerbackend._core import runtime

_PAUSE_SOFT = 1
_keeps_threads = False


@functools.cache
def _function(name: str) -> Any:
    try:
        return ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))[name]
    except (OSError, AttributeError):
        return None


@functools.cache
def lend_threads() -> None:
    found = map(_function, ("GOMP_parallel", "omp_get_thread_num"))
    runtime.use_threads(*(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in found))
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)


def _before_fork() -> None:
    """A child would wait for ever for this thread's team. Once that is ended, each starts anew."""
    global _keeps_threads
    pause = _function("omp_pause_resource_all")
    _keeps_threads = pause is None or pause(_PAUSE_SOFT) != 0


def _in_child() -> None:
    if _keeps_threads:
        runtime.use_threads(0, 0)

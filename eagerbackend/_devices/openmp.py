"""The OpenMP that torch uses, whose threads also run our launches: they are awake already."""

import ctypes
import functools
from typing import Any

from eagerbackend._core import runtime, system, torch_binaries

_PAUSE_SOFT = 1
# In the order of `csrc/runtime/openmp.h`.
_ENTRIES = """omp_get_thread_num GOMP_parallel __kmpc_global_thread_num __kmpc_push_num_threads
    __kmpc_fork_call""".split()
_keeps_threads = False


@functools.cache
def _function(name: str) -> Any:
    try:
        return torch_binaries.library(system.OPENMP_LIBRARY)[name]
    except (OSError, AttributeError):
        return None


@functools.cache
def lend_threads() -> None:
    found = map(_function, _ENTRIES)
    runtime.use_threads([ctypes.cast(function, ctypes.c_void_p).value or 0 for function in found])
    system.at_fork(before=_before_fork, after_in_child=_in_child)


def _before_fork() -> None:
    """A child would wait for ever for this thread's team. Once that is ended, each starts anew."""
    global _keeps_threads
    pause = _function("omp_pause_resource_all")
    _keeps_threads = pause is None or pause(_PAUSE_SOFT) != 0


def _in_child() -> None:
    if _keeps_threads:
        runtime.use_threads([0] * len(_ENTRIES))

"""The OpenMP that torch uses, whose threads also run our shorter launches."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch

_FUNCTIONS = {"parallel": "GOMP_parallel", "thread_number": "omp_get_thread_num"}


@functools.cache
def _functions() -> dict[str, Any]:
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
        found = {name: library[symbol] for name, symbol in _FUNCTIONS.items()}
    except (OSError, AttributeError):
        return {}
    found["parallel"].argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    found["parallel"].restype = None
    return found


def is_available() -> bool:
    return bool(_functions())


def run_on_all_threads(function_address: int, argument: Any) -> None:
    _functions()["parallel"](function_address, argument, torch.get_num_threads(), 0)


def addresses() -> dict[str, int]:
    """For the C++ fast path."""
    found = _functions()
    return {
        name: ctypes.cast(found.get(name, 0), ctypes.c_void_p).value or 0 for name in _FUNCTIONS
    }

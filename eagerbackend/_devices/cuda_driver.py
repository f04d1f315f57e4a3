"""Calls into NVIDIA's driver library. No toolkit is needed."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

from eagerbackend._core.errors import DeviceError

INSTALL = "Install NVIDIA's driver; in a container, give it access to the GPU"
_OUT_OF_MEMORY = 2

Word = ctypes.c_uint64  # a handle, an address or a size


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise DeviceError(f"libcuda.so.1 was not found. {INSTALL}") from None


def address_of(function: str) -> int:
    return Word.from_buffer(getattr(_library(), function)).value


def check(function: str, status: int) -> None:
    if status:
        name = ctypes.c_char_p(b"unknown")
        _library().cuGetErrorName(status, ctypes.byref(name))
        text = f"the CUDA driver's {function} returned error {status}"
        kind = (
            MemoryError if (function, status) == ("cuMemAlloc_v2", _OUT_OF_MEMORY) else DeviceError
        )
        raise kind(f"{text} ({(name.value or b'unknown').decode()})")


def call(function: str, *arguments: Any) -> None:
    """A plain integer is passed in 32 bits."""
    check(function, getattr(_library(), function)(*arguments))


def result_of(function: str, *arguments: Any, kind: Any = Word) -> Any:
    """Of a function whose first argument points to its result."""
    result = kind()
    call(function, ctypes.byref(result), *arguments)
    return result


def integer(function: str, *arguments: Any) -> int:
    return int(result_of(function, *arguments, kind=ctypes.c_int).value)


@contextlib.contextmanager
def current(context: Word) -> Iterator[None]:
    """Torch uses whichever context is current on its thread, so that is put back."""
    call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        result_of("cuCtxPopCurrent_v2")

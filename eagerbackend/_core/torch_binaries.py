"""Reaches into torch's C++ libraries with no compiler, by the symbols that they export."""

import ctypes
import functools
import re
import string
from collections.abc import Sequence
from ctypes import c_void_p
from pathlib import Path
from typing import Any

import torch

from eagerbackend._core import runtime, system, torch_version
from eagerbackend._core.leaks import never_free
from eagerbackend._core.torch_version import Private

_C, _ROOT = Private("torch._C"), Path(torch.__file__).parent
# As GCC spells them, and as Microsoft's compiler does, which includes an array's length.
_HOOKS = "_ZN2at6detail12getCUDAHooksEv", "?getCUDAHooks@detail@at@@YAAEBUCUDAHooksInterface@2@XZ"
_GUARDS = (
    "_ZN3c104impl26device_guard_impl_registryE",
    *(
        "?device_guard_impl_registry@impl@c10@@3V?$array@U?$atomic@PEBUDeviceGuardImplInterface@"
        f"impl@c10@@@std@@$0B{digit}@@std@@A"
        for digit in string.ascii_uppercase[:16]
    ),
)
_ALLOCATOR = (
    "_ZN3c1022GetDefaultCPUAllocatorEv",
    "?GetDefaultCPUAllocator@c10@@YAPEAUAllocator@1@XZ",
)
_AFFIRMED = "isBuilt", "isAvailable", "hasPrimaryContext", "init"
_BEFORE_A_TABLE, _LONGEST_TABLE = 2, 128  # in words


@functools.cache
def library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(_ROOT / "lib" / system.library_file(name)))


def _address_in(name: str, spellings: Sequence[str]) -> int:
    for spelling in spellings:
        if hasattr(library(name), spelling):
            return ctypes.cast(library(name)[spelling], c_void_p).value or 0
    raise torch_version.lacks(f"{spellings[0]} in {system.library_file(name)}")


def stand_in_for_cuda() -> None:
    """Have torch take ``cuda`` for its accelerator. Nothing has changed if it raises."""
    guards = ctypes.cast(_address_in("c10", _GUARDS), ctypes.POINTER(c_void_p))
    hooks = ctypes.CFUNCTYPE(c_void_p)(_address_in("torch_cpu", _HOOKS))()
    answers = dict.fromkeys(_AFFIRMED, runtime.always_true)
    answers["getPinnedMemoryAllocator"] = _address_in("c10", _ALLOCATOR)
    _override(hooks, {_hook_slots()[name]: function for name, function in answers.items()})
    kinds: Any = _C._autograd.DeviceType

    class Guard(_C._acc.DeviceGuard):  # type: ignore[name-defined]
        def type_(self) -> Any:
            return kinds.CUDA

    # Torch takes a guard from Python only for its spare type, so it is moved from there.
    _C._acc.register_python_privateuseone_device_guard(Guard())
    guards[int(kinds.CUDA)], guards[int(kinds.PrivateUse1)] = guards[int(kinds.PrivateUse1)], None


@functools.cache
def _hook_slots() -> dict[str, int]:
    """Torch's own header has the order of the virtual methods. GCC gives a destructor two slots."""
    header = (_ROOT / "include/ATen/detail/AcceleratorHooksInterface.h").read_text("utf-8")
    methods = re.findall(r"^\s*virtual [^~(]*?(\w+)\(", header, re.MULTILINE)
    first = 2 if hasattr(library("torch_cpu"), _HOOKS[0]) else 1
    return {name: slot for slot, name in enumerate(methods, first)}


def _override(instance: int, functions: dict[int, int]) -> None:
    """Give a C++ object a copy of its virtual table, with other functions in some slots."""
    pointer, before = c_void_p.from_address(instance), _BEFORE_A_TABLE * ctypes.sizeof(c_void_p)
    kind = c_void_p * _LONGEST_TABLE
    never_free(table := kind.from_buffer_copy(kind.from_address((pointer.value or 0) - before)))
    for slot, function in functions.items():
        table[_BEFORE_A_TABLE + slot] = function
    pointer.value = ctypes.addressof(table) + before

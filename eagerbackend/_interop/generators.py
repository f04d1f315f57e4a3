"""Torch's random generators: those of named devices, and a state in a backend tensor."""

import struct
from typing import Any

import torch

from eagerbackend._core import nn_internals, torch_internals
from eagerbackend._core.nn_internals import map_nested_tensors
from eagerbackend._core.wrapping import Function
from eagerbackend._devices import registry
from eagerbackend._frontend import random_keys
from eagerbackend._frontend.tensor import Tensor
from eagerbackend._interop import current_device
from eagerbackend._runtime import storage as storages

_Native: Any = torch.Generator
_STATE = struct.Struct("QQ")  # a seed and an offset, as NVIDIA's generator has


def module_functions() -> dict[str, Any]:
    """What the named devices' module needs for seeds and states. ``torch.cuda`` has the functions
    already, and ``iree`` draws from the CPU's generator."""
    if registry.torch_type == "cuda":
        return {"default_generators": random_keys.default_generators, **nn_internals.CUDA_IN_USE}
    return {
        "manual_seed": lambda seed: torch.default_generator.manual_seed(seed),
        "manual_seed_all": lambda seed: None,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    }


def add_cuda_defaults(count: int) -> None:
    """Give each new device a generator, seeded as if it had been there from the start."""
    defaults = random_keys.default_generators
    is_first = not defaults
    for index in range(len(defaults), count):
        defaults.append(torch.Generator(f"cuda:{index}").manual_seed(torch.initial_seed()))
    for seed in nn_internals.postponed_cuda_seeds() if is_first else ():
        seed()


def accept_backend_states() -> None:
    for name in ("set_state", "__setstate__"):
        torch_internals.override_method(_Native, name, _with_plain_state)


def _with_plain_state(restore: Function, generator: torch.Generator, state: Any) -> Any:
    """A generator reads its state straight from memory."""
    plain = map_nested_tensors(lambda t: storages.peek(t) if isinstance(t, Tensor) else t, state)
    return restore(generator, plain)


torch_internals.hide_from_dynamo(_with_plain_state)


class _AnyGenerator(type(_Native)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return type.__instancecheck__(_Native if cls is Generator else cls, instance)


class Generator(_Native, metaclass=_AnyGenerator):
    """Stands in for `torch.Generator`. One for a named device is the CPU's kind to torch's C++."""

    __module__ = "torch"

    def __new__(cls, device: Any = "cpu") -> Any:
        place = current_device.with_index(torch.device(device))
        if place.type != registry.torch_type:
            return _Native.__new__(_Native if cls is Generator else cls, place)
        registry.resolve(place)
        is_cuda = place.type == "cuda" and cls is Generator
        generator = _Native.__new__(_CudaGenerator if is_cuda else cls, "cpu")
        random_keys.stand_ins[torch_internals.identity_of(generator)] = generator
        generator._place = place
        return generator

    def __init__(self, device: Any = "cpu") -> None:
        pass

    @property
    def device(self) -> torch.device:
        return getattr(self, "_place", None) or super().device

    def clone_state(self) -> Any:
        return type(self)(self.device).set_state(self.get_state())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.device,), super().__reduce__()[2]


class _CudaGenerator(Generator):
    """Does what `csrc/device_type/generator.h` does, where that is not built."""

    _offset = 0

    def manual_seed(self, seed: int) -> Any:
        self._offset = 0
        return super().manual_seed(seed)

    def seed(self) -> Any:
        self._offset = 0
        return super().seed()

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> Any:
        if offset % 4:
            raise RuntimeError("offset must be a multiple of 4")
        self._offset = offset
        return self

    def get_state(self) -> torch.Tensor:
        words = _STATE.pack(self.initial_seed(), self._offset)
        with torch_internals.native():
            return torch.tensor(list(words), dtype=torch.uint8, device="cpu")

    def set_state(self, state: torch.Tensor) -> Any:
        if state.dtype != torch.uint8 or state.numel() != _STATE.size:
            raise RuntimeError("RNG state is wrong size")
        seed, offset = _STATE.unpack(bytes(state.tolist()))
        return self.manual_seed(seed).set_offset(offset)

    def __reduce__(self) -> tuple[Any, ...]:
        return Generator, (self.device,), self.get_state()

    __setstate__ = set_state

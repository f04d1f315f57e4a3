"""The generator that a draw uses, and the key that it gives to a kernel."""

import threading
import weakref

import torch

from eagerbackend._core import options, torch_internals
from eagerbackend._devices import registry

TORCH_DRAWS = "random numbers are drawn by torch"
default_generators: list[torch.Generator] = []  # of the devices named ``cuda``
# Python's generators for named devices. A call hands on only the CPU's generator inside one.
stand_ins = weakref.WeakValueDictionary[int, torch.Generator]()
_advancing = threading.RLock()
_SPREAD = 0x9E3779B97F4A7C15  # keeps the keys of nearby seeds far apart
_OFFSET_STEP = 4  # CUDA's offsets are multiples of it


def kernels_draw(*, is_named: bool) -> bool:
    """From the default generator."""
    wanted = options.current.kernel_random
    return registry.torch_type == "cuda" and is_named if wanted is None else wanted


def for_cuda(index: int, generator: torch.Generator | None) -> tuple[int, int]:
    """The next key of a generator of ``cuda``, by default that of device `index`."""
    generator = generator or default_generators[index]
    with _advancing:
        offset = generator.get_offset()
        generator.set_offset(offset + _OFFSET_STEP)
    high, low = divmod((generator.initial_seed() * _SPREAD + offset) % 2**64, 2**32)
    return low - 2**31, high - 2**31


def for_cpu(generator: torch.Generator | None) -> tuple[int, int]:
    with torch_internals.native():
        words = torch.randint(-(2**31), 2**31, (2,), generator=generator, device="cpu")
        key, other_key = words.tolist()
    return key, other_key

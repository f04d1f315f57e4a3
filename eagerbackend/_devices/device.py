"""What every device offers: memory, transfers and launches."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from eagerbackend._core.kernel import SCHEDULE_WORDS, Geometry, Kernel, Target
from eagerbackend._devices.pool import Buffer, Pool

_WORD_FORMATS = {"f32": "f4x", "f64": "d", "i32": "q", "i64": "q"}


class DirectLaunch(NamedTuple):
    """A launch that is a plain C call: ``function(block)``, on one thread or on torch's."""

    function: int
    is_threaded: bool
    words: Sequence[int]  # the parameter block, up to its bases


class Launcher(NamedTuple):
    """`start` takes buffers, the byte offset into each, and scalars. It returns when done."""

    start: Callable[[Sequence[Buffer], Sequence[int], Sequence[Any]], None]
    direct: DirectLaunch | None = None


class Device(ABC):
    """A place where tensors live and kernels run. Its string is its canonical name."""

    _target: Target
    _pool: Pool
    _is_host: bool
    _most_buffers: int
    _largest_buffer: int
    _is_hardware = False
    _launches_directly = False
    _rehearsed: dict[Kernel, str] | None = None  # if it only collects kernels, and their labels
    name: str

    def __init__(self, kind: str, index: int) -> None:
        self.type = kind
        self.index = index

    def __str__(self) -> str:
        return f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"<device {self}>"

    def __deepcopy__(self, memo: object) -> "Device":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)  # a name is accepted wherever a device is

    @abstractmethod
    def _upload(self, buffer: Buffer, offset: int, address: int, nbytes: int) -> None: ...

    @abstractmethod
    def _download(self, buffer: Buffer, offset: int, address: int, nbytes: int) -> None: ...

    def _driver_memory(self) -> tuple[int | None, int | None]:
        """Bytes used and in all."""
        return None, None

    @abstractmethod
    def _load(self, binary: bytes) -> Any: ...

    @abstractmethod
    def _launcher(self, executable: Any, kernel: Kernel, geometry: Geometry) -> Launcher: ...


class ParameterBlock:
    """Packs the words that `_core.kernel` describes; those known in advance are packed once."""

    def __init__(self, kernel: Kernel, geometry: Geometry, schedule: Sequence[int]) -> None:
        words = [*schedule, *[0] * (SCHEDULE_WORDS - len(schedule)), *geometry.words(kernel)]
        self.fixed_words = words
        self._fixed = struct.pack(f"<{len(words)}q", *words)
        self._dtypes = kernel.scalars
        scalars = "".join(_WORD_FORMATS[dtype] for dtype in kernel.scalars)
        layout = struct.Struct(f"<{len(self._fixed)}s{len(kernel.buffers)}q{scalars}")
        self._pack_into = layout.pack_into
        self.size = layout.size

    def write(self, memory: Any, bases: Iterable[int], scalars: Sequence[Any]) -> None:
        bases = tuple(bases)
        try:
            self._pack_into(memory, 0, self._fixed, *bases, *scalars)
        except (OverflowError, struct.error):
            converted = map(_convert, scalars, self._dtypes)
            self._pack_into(memory, 0, self._fixed, *bases, *converted)


def _convert(value: Any, dtype: str) -> Any:
    """As a C cast would: too large a float becomes infinite, and integers truncate and wrap."""
    if dtype == "f32":
        with np.errstate(over="ignore"):
            return float(np.float32(value))
    return value if dtype == "f64" else (int(value) + 2**63) % 2**64 - 2**63

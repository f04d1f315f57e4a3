"""What every device offers: memory, transfers and launches."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from eagerbackend._core.kernel import Kernel
from eagerbackend._core.target import Target
from eagerbackend._devices.pool import Buffer, Pool

_WORD_FORMATS = {"f32": "f4x", "f64": "d", "i32": "q", "i64": "q"}


@dataclass(eq=False)
class Launcher:
    """A loaded kernel. `start` takes the words of `Device._words`, buffers and scalars. On
    the host it returns when done. `function` is the kernel as a C function of its parameters, and
    `entry` is what a GPU's stream knows it by."""

    start: Callable[[Sequence[int], Sequence[Buffer], Sequence[Any]], None]
    function: int = 0
    entry: Any = None


class Device(ABC):
    """A place where tensors live and kernels run. Its string is its canonical name."""

    target: Target
    _pool: Pool
    is_hardware = False
    collected: dict[Kernel, str] | None = None  # if it only collects kernels, and their labels
    _native: object = None  # the C++ module's form of this device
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
    def upload(self, buffer: Buffer, offset: int, address: int, nbytes: int) -> None: ...

    @abstractmethod
    def download(self, buffer: Buffer, offset: int, address: int, nbytes: int) -> None: ...

    @abstractmethod
    def has_room(self, nbytes: int) -> bool:
        """Whether so much more could be allocated now."""

    def _prepare_launches(self) -> None:  # noqa: B027
        """Take the memory that this thread's launches need beside their buffers."""

    def wait(self) -> None:  # noqa: B027
        """Until all that was launched has run."""

    def _driver_addresses(self) -> list[int] | None:
        """What the C++ module needs to launch kernels on a GPU, if it can."""
        return None

    def driver_memory(self) -> tuple[int | None, int | None]:
        """Bytes used and in all."""
        return None, None

    @abstractmethod
    def load(self, binary: bytes, kernel: Kernel) -> Launcher: ...

    def __getattr__(self, name: str) -> Any:  # TEMPORARY, until the runtime is in place
        if name in ("allocate", "adopt", "usage", "reset_peak", "free_idle"):
            return getattr(self._pool, name)
        raise AttributeError(name)

    def borrow(self, owner: Any, address: int) -> Buffer:
        return Buffer(owner, address)


class ParameterBlock:
    """Packs the words that `_core.kernel` describes."""

    def __init__(self, kernel: Kernel) -> None:
        self._dtypes, words = kernel.scalars, kernel.words - len(kernel.scalars)
        layout = struct.Struct(f"<{words}q" + "".join(map(_WORD_FORMATS.__getitem__, self._dtypes)))
        self._pack_into = layout.pack_into
        self.size = layout.size

    def write(
        self, memory: Any, words: Sequence[int], bases: Sequence[int], scalars: Sequence[Any]
    ) -> None:
        try:
            self._pack_into(memory, 0, *words, *bases, *scalars)
        except (OverflowError, struct.error):
            self._pack_into(memory, 0, *words, *bases, *map(_convert, scalars, self._dtypes))


def _convert(value: Any, dtype: str) -> Any:
    """As a C cast would: too large a float becomes infinite, and integers truncate and wrap."""
    if dtype == "f32":
        with np.errstate(over="ignore"):
            return float(np.float32(value))
    return value if dtype == "f64" else (int(value) + 2**63) % 2**64 - 2**63

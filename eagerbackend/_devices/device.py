"""What every device offers: memory, transfers and kernels. Its stream does the work."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch

from eagerbackend._core import options, runtime
from eagerbackend._core.kernel import Kernel
from eagerbackend._core.lock import lock
from eagerbackend._core.target import Target

Buffer = Any


class Usage(NamedTuple):
    allocated: int = 0
    peak: int = 0
    cached: int = 0


class Device(ABC):
    """A place where tensors live and kernels run. Its string is its canonical name."""

    has_gpu = False  # whether any device so far is one: until then, some checks are spared
    name: str
    total_memory: int
    shortages = 0  # how often it has been out of memory
    shortage_heading = ""  # words that programs look for in that error
    is_hardware = False
    collected: dict[Kernel, str] | None = None  # if it only collects kernels, and their labels

    def __init__(self, kind: str, index: int, target: Target) -> None:
        self.type, self.index, self.target = kind, index, target
        Device.has_gpu |= target.is_gpu
        self.state = runtime.DeviceState(self, target.is_host, target.largest_buffer)
        self._capsule = self.state.capsule  # how the matcher finds the state
        self._stream: Any = None

    def __str__(self) -> str:
        return f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"<device {self}>"

    def __deepcopy__(self, memo: object) -> "Device":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)  # a name is accepted wherever a device is

    @property
    def planning_target(self) -> Target:
        bundle = options.current.bundle
        return bundle.planned_for(self.target) if bundle else self.target

    @abstractmethod
    def _start(self) -> Any:
        """Make its stream."""

    @abstractmethod
    def load(self, binary: bytes, kernel: Kernel) -> Any:
        """The kernel's code."""

    @abstractmethod
    def has_room(self, nbytes: int) -> bool:
        """Whether so much more could be allocated now."""

    def driver_memory(self) -> tuple[int | None, int | None]:
        """Bytes used and in all."""
        return None, None

    @property
    def stream(self) -> Any:
        """A GPU that is only listed is never started."""
        if self._stream is None:
            with lock:
                if self._stream is None:
                    self._stream = self.state.stream = self._start()
        return self._stream

    def allocate(self, nbytes: int) -> Buffer:
        try:
            return self.stream.arena.allocate(nbytes)
        except (MemoryError, OverflowError):
            if runtime.kept_copies.clear():
                return self.allocate(nbytes)
            raise self.shortage(nbytes) from None

    def shortage(self, nbytes: int) -> torch.OutOfMemoryError:
        self.shortages += 1
        return torch.OutOfMemoryError(
            f"{self.shortage_heading}{self} is out of memory: tried to allocate {nbytes:,} bytes, "
            f"with {self.usage().allocated:,} in use"
        )

    def capacity(self) -> int:
        return (
            min(self.total_memory, self._stream.arena.limit) if self._stream else self.total_memory
        )

    def limit_memory(self, nbytes: int) -> None:
        self.stream.arena.limit, self.state.credit = nbytes, 0

    def adopt(self, storage: Any) -> Buffer:
        """A buffer for host memory that torch allocated: counted as ours, but not kept."""
        return self.stream.arena.adopt(storage, storage.data_ptr(), storage.nbytes())

    def usage(self) -> Usage:
        return Usage(*self._stream.arena.usage()) if self._stream else Usage()

    def reset_peak(self) -> None:
        if self._stream:
            self._stream.arena.reset_peak()

    def free_idle(self) -> None:
        if self._stream:
            self._stream.arena.free_idle()

    def wait(self) -> None:
        """Until all that was launched has run."""
        if self._stream:
            self._stream.wait()

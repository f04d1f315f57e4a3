"""Streams and events. A device runs its work in the order of the calls, which satisfies any wait
that a program can ask for, so a stream is only a name and an event only a time."""

import contextlib
import itertools
import threading
import time
from typing import Any

import torch

from eagerbackend._api import pending
from eagerbackend._api.accelerator import devices
from eagerbackend._core import nn_internals
from eagerbackend._devices import registry
from eagerbackend._interop import current_device

__all__ = [
    "Event", "Stream", "StreamContext", "current_stream", "default_stream",
    "is_current_stream_capturing", "set_stream", "stream",
]  # fmt: skip

_TorchStream: Any = torch.Stream
_TorchEvent: Any = torch.Event
_ids = itertools.count(1)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.current: dict[int, Stream] = {}  # by the device's index
        self.blocks: list[StreamContext] = []


_thread = _Thread()


def _is_elsewhere(device: Any) -> bool:
    is_named = isinstance(device, str | torch.device)
    return is_named and torch.device(device).type != registry.torch_type


class Stream(_TorchStream):
    priority, cuda_stream, native_handle = 0, 0, 0

    def __new__(cls, device: Any = None, priority: int = 0, **fields: int) -> Any:
        if _is_elsewhere(device):
            return _TorchStream(device, priority=priority)
        if not fields:
            devices.resolve(device)
            fields = nn_internals.stream_fields(devices.index_of(device), next(_ids))
        stream = super().__new__(cls, **fields)
        stream.priority = priority
        return stream

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __enter__(self) -> "Stream":
        _thread.blocks.append(block := StreamContext(self))
        block.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        _thread.blocks.pop().__exit__()

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, 0

    def wait_event(self, event: Any) -> None:
        pass

    def wait_stream(self, stream: Any) -> None:
        pass

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self) -> None:
        pending.synchronize()

    def query(self) -> bool:
        self.synchronize()
        return True

    def is_capturing(self) -> bool:
        return False


def default_stream(device: Any = None) -> Stream:
    devices.resolve(device)
    return Stream(**nn_internals.stream_fields(devices.index_of(device), 0))


def current_stream(device: Any = None) -> Stream:
    if (index := devices.index_of(device)) not in _thread.current:
        _thread.current[index] = default_stream(index)
    return _thread.current[index]


def set_stream(stream: Stream | None) -> None:
    """Its device becomes the current one, too."""
    if stream is not None:
        current_device.exchange(stream.device_index)
        _thread.current[stream.device_index] = stream


class StreamContext(contextlib.AbstractContextManager[None]):
    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream
        self._before: list[Stream] = []

    def __enter__(self) -> None:
        if self.stream is not None:
            self._before = [current_stream(self.stream.device), current_stream()]
            set_stream(self.stream)

    def __exit__(self, *exception: object) -> None:
        for before in self._before:
            set_stream(before)


stream = StreamContext


def is_current_stream_capturing() -> bool:
    return False


class AnyEvent(_TorchEvent):
    """Stands in for `torch.Event`. One for timing waits, as it is recorded, for the work before."""

    device: torch.device | None = None
    _seconds: float | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if _is_elsewhere(args[0] if args else kwargs.get("device")):
            return _TorchEvent(*args, **kwargs)
        return super().__new__(cls, registry.torch_type)

    def __init__(self, device: Any = None, *, enable_timing: bool = False, **flags: bool) -> None:
        self._is_timing, self.device = enable_timing, torch.device(device or registry.torch_type)

    def record(self, stream: Stream | None = None) -> None:
        self.device = (stream or current_stream()).device
        if self._is_timing:
            devices.synchronize()
            self._seconds = time.perf_counter()

    def wait(self, stream: Stream | None = None) -> None:
        pass

    def synchronize(self) -> None:
        if self._seconds is None:
            pending.synchronize()

    def query(self) -> bool:
        self.synchronize()
        return True

    def elapsed_time(self, end_event: "AnyEvent") -> float:
        if not (self._is_timing and end_event._is_timing):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._seconds is None or end_event._seconds is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return (end_event._seconds - self._seconds) * 1000


class Event(AnyEvent):
    def __init__(self, enable_timing: bool = False, *more: bool, **flags: bool) -> None:
        super().__init__(enable_timing=enable_timing)

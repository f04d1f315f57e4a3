"""What the GPU drivers share. Their streams are in `csrc/runtime/gpu`."""

import contextlib

from eagerbackend._core.errors import DeviceError
from eagerbackend._core.exiting import at_last
from eagerbackend._core.target import Target
from eagerbackend._devices.device import Device


class GpuDevice(Device):
    def __init__(self, kind: str, index: int, target: Target, memory: int) -> None:
        super().__init__(kind, index, target)
        self.total_memory = memory
        self._capacity = memory - memory // 16  # the driver and a display take some
        at_last(self._finish)

    def _finish(self) -> None:
        """A driver's threads must not be at work when the process unloads it."""
        with contextlib.suppress(DeviceError):
            self.wait()

    def has_room(self, nbytes: int) -> bool:
        """By our own use alone, so that other programs cannot change which kernels run."""
        return self.usage().allocated + nbytes <= self._capacity

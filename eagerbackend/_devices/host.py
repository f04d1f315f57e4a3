"""Devices whose buffers are host memory, which torch's own kernels can use without a copy."""

from typing import Any

import psutil

from eagerbackend._core import runtime
from eagerbackend._core.kernel import TILE_BYTES
from eagerbackend._core.target import Target
from eagerbackend._devices import openmp
from eagerbackend._devices.device import Device

# Idle memory up to this much is kept, whatever else the process needs. Under a limit on the address
# space, a failure comes before anyone could be asked to make room, so only a small share is.
KEPT_BYTES = 144 << 20
SHARE_OF_A_LIMIT = 64
_TOTAL_BYTES = psutil.virtual_memory().total
_MOST_IDLE_BYTES = min(_TOTAL_BYTES // 8, 4 << 30)


class HostDevice(Device):
    name, total_memory = "host processor", _TOTAL_BYTES

    def __init__(self, kind: str, index: int, target: Target) -> None:
        super().__init__(kind, index, target)
        self._stream = self.state.stream = self._start()  # the matcher counts on it

    def _start(self) -> Any:
        openmp.lend_threads()
        return runtime.HostStream(_MOST_IDLE_BYTES, KEPT_BYTES, SHARE_OF_A_LIMIT, TILE_BYTES)

    def has_room(self, nbytes: int) -> bool:
        """The system refuses a mapping that passes a limit of the process, or its own memory."""
        return nbytes < 1 << 62 and runtime.can_map(nbytes + 1)

    def code_at(self, address: int, library: object) -> Any:
        """The kernel there, which stays loaded for as long as `library` is kept."""
        return runtime.host_code(address, self.target.calling_convention, library)

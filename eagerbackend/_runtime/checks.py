"""The outcomes of checks on an op's data. Each is a flag that a kernel writes."""

import ctypes

import torch

from eagerbackend._core.torch_internals import storage_of
from eagerbackend._runtime import queue, transfer
from eagerbackend._runtime.failures import raise_if_lost
from eagerbackend._runtime.flush import flush_until

REASON = "data check"
_MOST_DEFERRED = 256
deferred: dict[torch.Tensor, str] = {}


def is_raised(flag: torch.Tensor) -> bool:
    cell = queue.cell_of(storage_of(flag))
    flush_until(lambda: cell.writer, REASON)
    raise_if_lost(cell)
    if cell.device.target.is_host:
        return bool(ctypes.c_int32.from_address(cell.buffer.address).value)
    value = ctypes.c_int32()
    transfer.download_to(cell.device, cell.buffer, 0, ctypes.addressof(value), 4)
    return bool(value.value)


def defer(flag: torch.Tensor, culprit: str) -> None:
    deferred[flag] = culprit
    if len(deferred) > _MOST_DEFERRED:
        raise_deferred()


def raise_deferred() -> None:
    """Before values come back from a GPU."""
    for flag, culprit in deferred.copy().items():
        has_failed = is_raised(flag)
        deferred.pop(flag, None)  # only now, so that Ctrl-C does not lose the check
        if has_failed:
            raise RuntimeError(
                f"{culprit} was given data that torch rejects, such as an index out of range, "
                "so what follows from it is wrong. Turn `defer_checks` off for torch's error."
            )

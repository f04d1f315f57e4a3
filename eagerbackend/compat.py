"""The 2022 names of ``torch_mlir.eager_mode`` and SHARK: old scripts only change imports."""

import threading
import types
from typing import Any

import torch

from eagerbackend._api import backend as _backend
from eagerbackend._api.memory import memory_info as _memory_info
from eagerbackend._devices import registry as _registry
from eagerbackend._frontend.tensor import Tensor as _Tensor

__all__ = [
    "AMDSharkEagerMode",
    "EagerModeIREELinalgOnTensorsBackend",
    "SharkEagerMode",
    "TorchMLIRTensor",
    "print_free_mem",
    "torch_mlir_tensor",
]


class EagerModeIREELinalgOnTensorsBackend:
    """Names a device. Assign it to ``torch_mlir_tensor.backend``."""

    def __init__(self, device: _registry.DeviceLike = "cpu") -> None:
        self.device = _registry.resolve(device)


class _AnyBackendTensor(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _Tensor)


class TorchMLIRTensor(metaclass=_AnyBackendTensor):
    """Makes an `eagerbackend.Tensor` on the device of ``torch_mlir_tensor.backend``."""

    def __new__(cls, elem: Any, *, requires_grad: bool = False) -> Any:
        chosen = torch_mlir_tensor.backend
        if chosen is not None and not isinstance(chosen, EagerModeIREELinalgOnTensorsBackend):
            raise TypeError(
                "torch_mlir_tensor.backend must be an EagerModeIREELinalgOnTensorsBackend, "
                f"not {type(chosen).__name__}"
            )
        source = elem if isinstance(elem, torch.Tensor) else torch.as_tensor(elem.__array__())
        tensor = _Tensor(source, chosen.device if chosen else None)
        return tensor.requires_grad_() if requires_grad else tensor


torch_mlir_tensor = types.SimpleNamespace(backend=None, TorchMLIRTensor=TorchMLIRTensor)


class _Switchboard:
    """The live modes of one thread. The newest decides; after the last, the earlier backend does.

    A mode can die on another thread, or in the middle of an op, so dying only changes the device
    of the dispatch mode, and leaves the thread's stack of modes alone.
    """

    def __init__(self) -> None:
        self._earlier = _backend.get_backend()
        self.mode = _backend.Mode(None)
        self.devices: dict[object, Any] = {}

    def update(self) -> None:
        self.mode.device = next(reversed(self.devices.values()), self._earlier)


_thread = threading.local()


class AMDSharkEagerMode:
    """The backend is on from construction until this object dies."""

    def __init__(self, device: _registry.DeviceLike = "cpu") -> None:
        chosen = _backend.mode_for(device or "")
        assert chosen is not None
        _backend.check_outside_other_modes()
        board = getattr(_thread, "board", None)
        if board is None or board.mode is not _backend.current_mode():
            board = _thread.board = _Switchboard()
            _backend.replace_mode(board.mode)
        self._board = board
        board.devices[id(self)] = chosen.device
        board.update()

    def __del__(self) -> None:
        if board := getattr(self, "_board", None):
            del board.devices[id(self)]
            board.update()


SharkEagerMode = AMDSharkEagerMode


def print_free_mem() -> None:
    """Print the MiB in use on each GPU: the driver's figure, or ours if it has none."""
    gpus = _registry.survey_gpus()[0]
    for gpu in (gpu for gpu in gpus if gpu.type == gpus[0].type):
        info = _memory_info(gpu)
        used = info.allocated + info.cached if info.driver_used is None else info.driver_used
        print(f"GPU {gpu.index} memory: used={used / 2**20:.0f}")

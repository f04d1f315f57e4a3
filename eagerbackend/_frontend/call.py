"""One call of an op, as routes and handlers pass it on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from eagerbackend._core.torch_internals import CPU
from eagerbackend._devices import registry
from eagerbackend._devices.device import Device
from eagerbackend._frontend import placement
from eagerbackend._frontend.schema import (
    Args,
    Kwargs,
    Schema,
    lacks_tensor,
    map_tensors,
    tensors_in,
)
from eagerbackend._frontend.tensor import is_named


class AtenCall(NamedTuple):
    schema: Schema
    args: Args
    kwargs: Kwargs
    default: Device | None  # where it runs if no operand says

    def tensors(self) -> list[tuple[str, torch.Tensor]]:
        return self.schema.tensors(self.args, self.kwargs)

    def device(self) -> Device:
        return placement.choose(self.schema, self.tensors(), self.default)

    def is_named(self) -> bool:
        """Whether an operand is on a named device, or it asks for one."""
        return bool(registry.torch_devices) and (
            placement.is_name(self.kwargs.get("device"))
            or any(is_named(tensor) for _, tensor in self.tensors())
        )

    def place_on(self, device: Device) -> torch.device:
        """Where torch is told that its results are."""
        if device not in registry.torch_devices or not self.is_named():
            return CPU
        return torch.device(registry.torch_type, registry.torch_devices.index(device))

    def run(self) -> Any:
        try:
            return self.schema.call(*self.args, **self.kwargs)
        except RuntimeError as error:
            if not lacks_tensor(error):
                raise
        return self.schema.op.overloadpacket(*self.args, **self.kwargs)

    def run_on(self, others: dict[int, torch.Tensor], handler: "Handler") -> Any:
        """With `others` for the operands of those ids. One that is returned comes back as that."""
        operands = tensors_in([self.args, *self.kwargs.values()])
        originals = {id(others[id(t)]): t for t in operands if id(t) in others}
        args, kwargs = map_tensors(lambda t: others.get(id(t), t), (self.args, self.kwargs))
        results = handler(self._replace(args=args, kwargs=kwargs))
        return map_tensors(lambda t: originals.get(id(t), t), results)


Handler = Callable[[AtenCall], Any]

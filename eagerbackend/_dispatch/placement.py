"""Which device an op runs on."""

from eagerbackend._core.errors import DeviceError
from eagerbackend._dispatch.schema import Args, Kwargs, Schema, tensors_in
from eagerbackend._dispatch.tensor import Tensor
from eagerbackend._engine.storage import cell_of
from eagerbackend._runtime import registry
from eagerbackend._runtime.device import Device


def choose(schema: Schema, args: Args, kwargs: Kwargs, default: Device | None) -> Device:
    """Where the operands live. Plain and 0-d operands follow the others, unless written to."""
    chosen = follower = None
    for name, value in schema.named(args, kwargs):
        for tensor in tensors_in(value):
            cell = cell_of(tensor) if type(tensor) is Tensor else None
            if cell is None or cell.device is chosen:
                continue
            if tensor.dim() == 0 and name not in schema.written:
                follower = follower or cell.device
            elif chosen is None:
                chosen = cell.device
            else:
                raise DeviceError(
                    f"{schema.name} got operands on {chosen} and on {cell.device}. "
                    "Move one with eagerbackend.to(tensor, device)."
                )
    return chosen or follower or default or registry.resolve("cpu")

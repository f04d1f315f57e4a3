"""Gives a program that asks for NCCL the gloo transport, which every build of torch has."""

from typing import Any

import torch.distributed as dist

from eagerbackend._core import nn_internals
from eagerbackend._core.wrapping import Function, patch
from eagerbackend._devices import registry


def install() -> None:
    if dist.is_available():
        dist.Backend.default_device_backend_map[registry.torch_type] = dist.Backend.GLOO
        patch(*nn_internals.process_group_maker(), _with_gloo)


def _with_gloo(
    make: Function, /, size: int, rank: int, ranks: Any, *args: Any, **kwargs: Any
) -> Any:
    """Collectives get host memory, so no device is bound to the group."""
    transport, *rest = args
    if "nccl" in transport or transport == dist.Backend.UNDEFINED:
        transport, kwargs = dist.Backend(dist.Backend.GLOO), kwargs | {"backend_options": None}
    return make(size, rank, ranks, transport, *rest, **kwargs | {"device_id": None})

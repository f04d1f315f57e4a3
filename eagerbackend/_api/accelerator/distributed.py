"""Gives a program that asks for NCCL the gloo transport, which every build of torch has."""

from typing import Any

import torch.distributed as dist

from eagerbackend._core import nn_internals
from eagerbackend._core.wrapping import Function, patch
from eagerbackend._devices import registry


def install() -> None:
    if not dist.is_available():
        return
    maker, timeout, statistics = nn_internals.process_group_parts()
    dist.Backend.default_device_backend_map[registry.torch_type] = dist.Backend.GLOO
    patch(*maker, _with_gloo)
    patch(*timeout, lambda choose, transport: choose(_served_by(transport)))
    if registry.torch_type == "cuda":  # they need a timer that only NVIDIA's events give
        setattr(*statistics, lambda logger: None)


def _served_by(transport: str) -> str:
    is_ours = registry.torch_type == "cuda" and "nccl" in transport
    return dist.Backend.GLOO if is_ours or transport == dist.Backend.UNDEFINED else transport


def _with_gloo(make: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Collectives get host memory, so a group is bound to none of the named devices."""
    size, rank, ranks, asked, *rest = args
    if (transport := _served_by(asked)) != asked:
        kwargs["backend_options"] = None
    if transport == dist.Backend.GLOO:
        kwargs["device_id"] = None
    return make(size, rank, ranks, transport, *rest, **kwargs)

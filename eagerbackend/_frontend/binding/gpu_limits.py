"""What a GPU cannot do correctly, found at the call so that the op falls back with its reason."""

import functools
import math
from collections.abc import Iterable

from eagerbackend._core.errors import NoKernel
from eagerbackend._core.kernel import Node, optional_types
from eagerbackend._core.sizes import larger
from eagerbackend._devices.device import Device
from eagerbackend._ir.recipe import Recipe

_TYPE_NAMES = {"f64": "64-bit floats", "i64": "64-bit integers", "i16": "16-bit types"}
_TYPE_NAMES |= {"i8": "8-bit types"}


def is_too_narrow(device: Device, recipe: Recipe) -> bool:
    """Whether its rule has to compute positions in 64 bits."""
    if device.target.wide_from is None:
        return False
    sizes = [n for x in recipe.layouts for n in (x.span, math.prod(x.shape))]
    largest = functools.reduce(larger, [*sizes, *recipe.temporaries.values()])
    return bool(largest >= device.target.wide_from)


def check_recipe(device: Device, recipe: Recipe) -> None:
    for step in recipe.steps:
        if not (device.target.wide_from or any(step.reduced)) and math.prod(step.sizes) >= 2**31:
            raise NoKernel("it has too many elements for 32-bit indices")
        check_types(device, step.nodes, (index_map.dtype for index_map in step.index_maps()))
    check_fits(device, [*(x.nbytes for x in recipe.layouts), *recipe.temporaries.values()])


def check_types(device: Device, nodes: Iterable[Node], stored: Iterable[str]) -> None:
    if missing := sorted(optional_types(nodes, stored) - set(device.target.features)):
        raise NoKernel(f"{device} has no {_TYPE_NAMES[missing[0]]}")


def check_fits(device: Device, sizes: Iterable[int]) -> None:
    limit = device.target.largest_buffer
    if any(size > limit for size in sizes):
        raise NoKernel(f"a kernel on {device} cannot address over {limit:,} bytes")

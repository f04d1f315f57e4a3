"""What a GPU cannot do correctly, found at the call so that the op falls back with its reason."""

import math
from collections.abc import Iterable

from eagerbackend._core.errors import NoKernel
from eagerbackend._core.kernel import optional_types
from eagerbackend._devices.device import Device
from eagerbackend._devices.pool import largest_within
from eagerbackend._ir.recipe import Recipe

_TYPE_NAMES = {"f64": "64-bit floats", "i64": "64-bit integers", "i16": "16-bit types"}
_TYPE_NAMES |= {"i8": "8-bit types"}


def check_recipe(device: Device, recipe: Recipe) -> None:
    needed = set[str]()
    for step in recipe.steps:
        if math.prod(step.sizes) >= 2**31 and not any(step.reduced):
            raise NoKernel("it has too many elements for 32-bit indices")
        needed |= optional_types(step.nodes, (walk.dtype for walk in step.walks()))
    if missing := sorted(needed - set(device._target.features)):
        raise NoKernel(f"{device} has no {_TYPE_NAMES[missing[0]]}")
    check_fits(device, [*(x.nbytes for x in recipe.layouts), *recipe.temporaries.values()])


def check_fits(device: Device, sizes: Iterable[int]) -> None:
    limit = largest_within(device._largest_buffer)
    if any(size > limit for size in sizes):
        raise NoKernel(f"a kernel on {device} cannot address over {device._largest_buffer:,} bytes")

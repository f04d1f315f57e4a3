"""What a GPU cannot do correctly, found at the call so that the op falls back with its reason."""

import math
from collections.abc import Iterable

from eagerbackend._core.errors import NoKernel
from eagerbackend._devices.device import Device
from eagerbackend._devices.pool import largest_within
from eagerbackend._ir.recipe import Recipe

# The optional device type that holds each dtype.
_HELD_IN = {"f64": "f64", "i64": "i64", "i16": "i16", "f16": "i16", "bf16": "i16"}
_HELD_IN |= {"i8": "i8", "u8": "i8"}
_TYPE_NAMES = {"f64": "64-bit floats", "i64": "64-bit integers", "i16": "16-bit types"}
_TYPE_NAMES |= {"i8": "8-bit types"}


def check_recipe(device: Device, recipe: Recipe) -> None:
    needed = set()
    for step in recipe.steps:
        if math.prod(step.sizes) >= 2**31 and not any(step.reduced):
            raise NoKernel("it has too many elements for 32-bit indices")
        needed |= {_HELD_IN[node.dtype] for node in step.nodes if node.dtype in _HELD_IN}
        needed |= {"i8" for walk in step.walks() if walk.dtype == "bool"}
        needed |= {"f64" for node in step.nodes if node.op == "pow"}
    if "f64" in needed:  # the math library works on its bits
        needed.add("i64")
    if missing := sorted(needed - set(device._target.features)):
        raise NoKernel(f"{device} has no {_TYPE_NAMES[missing[0]]}")
    check_fits(device, [*(x.nbytes for x in recipe.layouts), *recipe.temporaries.values()])


def check_fits(device: Device, sizes: Iterable[int]) -> None:
    limit = largest_within(device._largest_buffer)
    if any(size > limit for size in sizes):
        raise NoKernel(f"a kernel on {device} cannot address over {device._largest_buffer:,} bytes")

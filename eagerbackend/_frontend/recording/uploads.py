"""Says, once, that a large plain tensor is sent to a GPU for op after op."""

import warnings
from collections.abc import Sequence

import torch

from eagerbackend._core.caller import users_frame
from eagerbackend._core.torch_internals import address_of, storage_of
from eagerbackend._devices import registry
from eagerbackend._devices.device import Device
from eagerbackend._frontend.recording.foreign import SNAPSHOT_BYTES
from eagerbackend._frontend.tensor import Tensor
from eagerbackend._ir.recipe import Recipe
from eagerbackend._runtime import storage as storages

_USUAL_UPLOADS = 2  # of a batch: for the forward pass, and for the backward pass
_TRANSFERS = "aten.copy_.", "aten._to_copy."  # which the user has asked for
has_warned = False


def notice(device: Device, recipe: Recipe, tensors: Sequence[torch.Tensor]) -> None:
    """Counts on each storage how often in a row the same stretch of it has gone up."""
    if has_warned or recipe.name.startswith(_TRANSFERS):
        return
    for operand in recipe.read:
        tensor = tensors[operand]
        if (
            type(tensor) is Tensor
            or (nbytes := storages.layout_of(tensor).nbytes) <= SNAPSHOT_BYTES
        ):
            continue
        storage, stretch = storage_of(tensor), (address_of(tensor), nbytes)
        count = getattr(storage, "_uploads", {}).get(stretch, 0) + 1
        storage._uploads = {stretch: count}
        if count > _USUAL_UPLOADS:
            return _warn(device, nbytes)


def _warn(device: Device, nbytes: int) -> None:
    global has_warned
    has_warned = True
    move = f'eagerbackend.to(x, "{device}")'
    if device in registry.torch_devices:
        move = f'x.to("{registry.torch_type}:{registry.torch_devices.index(device)}")'
    message = (
        f"a plain CPU tensor of {nbytes >> 10:,} KiB is uploaded to {device} for every op that "
        f"reads it. Move it, or the module that holds it, once: x = {move}. This is said only once."
    )
    frame = users_frame(outside_packages=True) or users_frame()
    line = (frame.f_code.co_filename, frame.f_lineno) if frame else ("<unknown>", 0)
    warnings.warn_explicit(message, UserWarning, *line)

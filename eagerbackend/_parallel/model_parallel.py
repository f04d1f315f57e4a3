"""A sequence of layers, cut into pieces that live on different devices."""

import bisect
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from eagerbackend._api.moving import move_in_place
from eagerbackend._core.nn_internals import named_layers
from eagerbackend._core.torch_internals import storage_of
from eagerbackend._devices.device import Device
from eagerbackend._frontend import subclasses
from eagerbackend._frontend.copying import check_movable
from eagerbackend._parallel.naming import DeviceList, device_list, listed, whole_number
from eagerbackend._parallel.transfer import run_on


class ModelParallel(nn.Module):
    """Cuts `net` after each layer index in `splits`, and puts the pieces on `devices` in order.

    The layers keep their names, so its state dict is that of `net`.
    """

    __module__ = "eagerbackend.parallel"

    def __init__(
        self, net: nn.Sequential, devices: DeviceList, splits: int | str | Iterable[int | str]
    ) -> None:
        super().__init__()
        _check_is_a_plain_sequence(net)
        self.splits = [whole_number(split, "a split") for split in listed(splits)]
        _check_splits(self.splits, len(listed(devices)), len(net))
        self.devices = device_list(devices)
        self.training = net.training
        for name, layer in named_layers(net):
            self.add_module(name, layer)
        for device, tensors in _tensors_by_device(self._placed_layers()).items():
            move_in_place(tensors, device)

    def _placed_layers(self) -> Iterator[tuple[str, nn.Module, Device]]:
        for index, (name, layer) in enumerate(named_layers(self)):
            yield name, layer, self.devices[bisect.bisect_left(self.splits, index)]

    def forward(self, input: Any) -> Any:
        for _, layer, device in self._placed_layers():
            input = run_on(device, layer, (input,), {})
        return input

    def extra_repr(self) -> str:
        return f"devices={','.join(map(str, self.devices))!r}, splits={self.splits}"


def _check_is_a_plain_sequence(net: object) -> None:
    if not isinstance(net, nn.Sequential):
        raise TypeError(f"ModelParallel cuts an nn.Sequential, not a {type(net).__name__}")
    if type(net).forward is not nn.Sequential.forward:
        raise TypeError(f"{type(net).__name__} has a forward of its own, so it cannot be cut")
    if own := [name for name, _ in _named_tensors(net) if "." not in name]:
        raise ValueError(f"{own[0]!r} belongs to no layer, so it has no device")


def _check_splits(splits: list[int], devices: int, layers: int) -> None:
    for split in splits:
        if not 0 <= split < layers - 1:
            raise ValueError(
                f"split {split} is out of range: a net of {layers} layers can be cut after "
                + (f"layers 0 to {layers - 2}" if layers > 1 else "none of them")
            )
    for earlier, later in itertools.pairwise(splits):
        if earlier == later:
            raise ValueError(f"split {later} is repeated in {splits}")
        if earlier > later:
            raise ValueError(f"splits must be in increasing order, not {splits}")
    if devices and len(splits) != devices - 1:
        raise ValueError(
            f"{devices} devices need {devices - 1} splits, one fewer, but there are {len(splits)}"
        )


def _named_tensors(module: nn.Module, prefix: str = "") -> list[tuple[str, torch.Tensor]]:
    return [*module.named_parameters(prefix), *module.named_buffers(prefix)]


def _tensors_by_device(
    layers: Iterable[tuple[str, nn.Module, Device]],
) -> dict[Device, list[torch.Tensor]]:
    found: dict[Device, list[torch.Tensor]] = {}
    first_user: dict[Any, tuple[str, Device]] = {}
    for prefix, layer, device in layers:
        for name, tensor in _named_tensors(layer, prefix):
            check_movable(tensor)
            for part in subclasses.parts(tensor):
                other, place = first_user.setdefault(storage_of(part), (name, device))
                if place is not device:
                    raise ValueError(
                        f"{other!r} and {name!r} are tied, but would be on {place} and on "
                        f"{device}. Put their layers on one device."
                    )
            found.setdefault(device, []).append(tensor)
    return found

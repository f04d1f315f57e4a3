"""Has `torch.ao`'s dynamic linear layers run as kernels.

Their weight is packed in an object that only torch's engine can read, and that never changes. So it
is unpacked once, to the input's device, and the copy serves as long as the layer has that object.
"""

import functools
import weakref
from typing import Any

import torch
import torch.nn.functional as F

from eagerbackend._core import nn_internals, torch_internals
from eagerbackend._core.wrapping import Function
from eagerbackend._devices.device import Device
from eagerbackend._frontend.composed.dynamic_linear import dynamic_linear
from eagerbackend._frontend.tensor import Tensor, device_of
from eagerbackend._interop.on_import import adapt_when_imported


class _Unpacked:
    """Its `operands` are empty if the layer was packed for an engine that computes otherwise."""

    def __init__(
        self, layer: Any, packed: Any, forward: Function, device: Device, has_relu: bool
    ) -> None:
        self.packed, self.device, self.has_relu = packed, device, has_relu
        with torch_internals.native():
            weight, bias = layer.weight(), layer.bias()
            self.bias = None if bias is None else bias.detach()  # which its owner may still change
            self.operands, self.depth = _operands(weight), weight.shape[1]
            is_fbgemm = torch.backends.quantized.engine in ("x86", "fbgemm") and weight.numel()
            if not is_fbgemm or (weight.is_quantized and not self._agrees(layer, forward)):
                self.operands = []
        self.operands = [t if t is None else Tensor(t, device) for t in self.operands]

    def _agrees(self, layer: Any, forward: Function) -> bool:
        """The engine may have changed since, and an old checkpoint's layer uses all eight bits."""
        x = torch.arange(2 * self.depth, device="cpu").float().cos().view(2, -1).add(0.25) * 1e6
        expected = forward(layer, x)
        return bool((self(x) - expected).abs().max() <= 1e-6 * expected.abs().max())

    def takes(self, x: torch.Tensor) -> bool:
        """Autocast and autograd would treat a float16 weight's `linear` unlike torch's op."""
        if len(self.operands) == 1 and (x.requires_grad or torch.is_autocast_enabled("cpu")):
            return False
        return bool(self.operands) and x.shape[-1] == self.depth and x.numel() > 0

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if len(self.operands) == 1:
            y = F.linear(x, self.operands[0].float())
        else:
            y = _dynamic_linear(x, *self.operands)
        y = y if self.bias is None else y + self.bias
        return y.relu() if self.has_relu else y


_dynamic_linear = torch_internals.entry_point(dynamic_linear)
_unpacked = weakref.WeakKeyDictionary[torch.nn.Module, _Unpacked]()


def _operands(weight: torch.Tensor) -> list[Any]:
    if not weight.is_quantized:
        return [weight.half()]
    if weight.qscheme() == torch.per_tensor_affine:
        ones = torch.ones(len(weight), dtype=torch.float64, device="cpu")
        scales, zeros = ones * weight.q_scale(), ones * weight.q_zero_point()
    else:
        scales, zeros = weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
    levels, zeros = weight.int_repr(), zeros.int()
    sums = levels.sum(1, dtype=torch.int32) - zeros * weight.shape[1]
    return [levels, scales.float(), sums, zeros if zeros.any() else None]


def install() -> None:
    plain, fused = "torch.ao.nn.quantized.dynamic", "torch.ao.nn.intrinsic.quantized.dynamic"
    adapt_when_imported(plain, lambda module: _adapt(module.Linear, has_relu=False))
    adapt_when_imported(fused, lambda module: _adapt(module.LinearReLU, has_relu=True))


def _adapt(kind: Any, *, has_relu: bool) -> None:
    original = kind.forward

    # TorchScript compiles the original's source, with the globals of this module.
    @functools.wraps(original)
    def forward(self: Any, x: torch.Tensor) -> torch.Tensor:
        is_ours = type(x) is Tensor and x.is_cpu and x.dtype == torch.float32 and x.dim() > 1
        if not is_ours or torch.compiler.is_compiling() or torch_internals.is_recording_reads():
            return original(self, x)
        known, packed, device = _unpacked.get(self), nn_internals.packed_weight(self), device_of(x)
        if known is None or known.packed is not packed or known.device is not device:
            assert device is not None
            known = _unpacked[self] = _Unpacked(self, packed, original, device, has_relu)
        return known(x) if known.takes(x) else original(self, x)

    kind.forward = forward

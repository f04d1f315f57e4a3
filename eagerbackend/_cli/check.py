"""``eagerbackend check``: whether a device is right, and how fast it is."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

import eagerbackend as eb
from eagerbackend._devices.device import Device
from eagerbackend._report.bandwidth import ELEMENTS, best_seconds, bytes_a_second

_Place = Callable[[torch.Tensor], torch.Tensor]

# Each is a function, and the shapes of its operands.
_PROGRAMS: dict[str, tuple[Callable[..., torch.Tensor], list[tuple[int, ...]]]] = {
    "elementwise": (lambda x, y: F.gelu(x) * y.sin() + x.exp() / (1 + y * y), [(99, 65), (65,)]),
    "whole quotients": (lambda x: (7 * (y := (x * 500).round() + 0.5) / y).floor(), [(2000,)]),
    "NaN and infinity": (lambda x: (x.log() + x / (x - x)).nan_to_num(1.0, 2.0, 3.0), [(500,)]),
    "rows and columns": (lambda x: F.layer_norm(x, [300]).softmax(1) + x.mean(0), [(70, 300)]),
    "a long sum": (lambda x: x.square().mean(), [(1 << 20,)]),
    "matrix and vector": (F.linear, [(1, 300), (70, 300)]),
    "matrix products": (lambda x, w: F.linear(x, w).tanh(), [(730, 40), (725, 40)]),
    "convolution": (lambda x, w: F.conv2d(x, w, padding=1), [(2, 17, 9, 9), (18, 17, 3, 3)]),
    "attention": (
        functools.partial(F.scaled_dot_product_attention, is_causal=True),
        [(1, 2, 70, 32)] * 3,
    ),
    "indexing": (lambda x: x[x.argmax(1)].cumsum(1).sort().values, [(90, 90)]),
}
SIDES = 512, 1024, 2048, 4096
_LONG_ENOUGH = 0.02  # seconds, for one turn of a measurement
_CHAIN = 200


def _with_gradients(function: Callable[..., Any], operands: list[torch.Tensor]) -> list[Any]:
    result = function(*(x.requires_grad_() for x in operands))
    return [result, *torch.autograd.grad(result, operands, result.detach().cos())]


def _difference(name: str, device: Device) -> str | None:
    function, shapes = _PROGRAMS[name]
    generator = torch.Generator().manual_seed(0)
    operands = [torch.randn(shape, generator=generator) / 2 for shape in shapes]
    try:
        # A host leaves some ops to torch by design.
        with eb.configure(strict=device.target.is_gpu):
            ours = eb.to_torch(_with_gradients(function, [eb.Tensor(x, device) for x in operands]))
        native = _with_gradients(function, operands)
        torch.testing.assert_close(ours, native, rtol=1e-4, atol=1e-4, equal_nan=True)
    except Exception as error:
        return " ".join(str(error).split())[:200]
    return None


def _rates(
    place: _Place, wait: Callable[[], None], elements: int, sides: Sequence[int]
) -> list[str]:
    bandwidth = bytes_a_second(place(torch.ones(elements)), wait)
    for side in sides:
        matrix = place(torch.ones(side, side))
        seconds = best_seconds(functools.partial(torch.mm, matrix, matrix), wait)
        if seconds > _LONG_ENOUGH:
            break
    small = place(torch.ones(8))
    launch = best_seconds(lambda: [small.neg_() for _ in range(_CHAIN)], wait) / _CHAIN
    return [
        f"bandwidth: {bandwidth / 1e9:,.1f} GB/s",
        f"float32 matmul, {side} a side: {2 * side**3 / seconds / 1e9:,.1f} GFLOP/s",
        f"an op with a launch of its own: {launch * 1e6:,.1f} us",
    ]


def agreements(device: Device) -> Iterator[tuple[str, bool]]:
    """A line for each program, with whether it agrees with native torch."""
    for name in _PROGRAMS:
        with eb.backend(None), eb.configure(compile="wait"):
            difference = _difference(name, device)
        yield f"{name}: {f'FAILED: {difference}' if difference else 'agrees'}", not difference


def rates(device: Device, elements: int = ELEMENTS, sides: Sequence[int] = SIDES) -> list[str]:
    """The matmul is the first of `sides` that takes long enough to time, or else the last."""
    with eb.backend(None), eb.configure(compile="wait", fuse=False):
        lines = _rates(lambda x: eb.Tensor(x, device), eb.synchronize, elements, sides)
        if device.is_hardware and torch.cuda.is_available():
            native = _rates(torch.Tensor.cuda, torch.cuda.synchronize, elements, sides)
            lines += [f"torch's own CUDA, {line}" for line in native]
    return lines

"""A GPU against torch's own CUDA on the same card: fused groups, contractions and training steps.

Each side waits for its GPU after every step, so the host's time counts too. A torch without CUDA
computes its side on the CPU.
"""

import argparse
import functools
import math
import statistics
import time
import traceback
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import eagerbackend as eb
from benchmarks import kernels
from benchmarks.llama import Llama
from benchmarks.models import descend
from eagerbackend._devices import registry

HALF, SINGLE = torch.bfloat16, torch.float32


class Sizes(NamedTuple):
    steps: int
    matrix: tuple[int, int]  # of the fused groups
    sides: tuple[int, ...]  # of the matmuls
    images: tuple[int, int, int, int]  # that are convolved
    heads: tuple[int, int, int, int]  # that attend
    llamas: tuple[tuple[torch.dtype, int, int, int, int], ...]  # layers, width, batch and length
    pictures: tuple[int, int, int]  # that a net trains on: how many, their side, its channels


FULL = Sizes(
    steps=15,
    matrix=(16384, 8192),
    sides=(4096, 1024),
    images=(32, 128, 56, 56),
    heads=(4, 16, 2048, 64),
    llamas=((SINGLE, 4, 256, 4, 128), (SINGLE, 4, 1024, 8, 512), (HALF, 4, 1024, 8, 512)),
    pictures=(128, 32, 64),
)
QUICK = Sizes(
    steps=3,
    matrix=(16, 64),
    sides=(64,),
    images=(1, 16, 6, 6),
    heads=(1, 1, 32, 16),
    llamas=((HALF, 1, 32, 2, 8),),
    pictures=(2, 8, 4),
)


class Case(NamedTuple):
    """`build` takes a function that moves things to the GPU, and returns the step. `amount` is its
    bytes or its floating-point operations. A program's steps run under a backend. Rounding takes a
    rough one so far that it need only be as near as torch's own to the case before it."""

    name: str
    build: object
    tolerance: float
    amount: float = 0
    unit: str = ""
    is_program: bool = False
    is_rough: bool = False


def short(dtype):
    return str(dtype).removeprefix("torch.")


def column_sums(x):
    return x.sum(0)


def total(x):
    return x.square().mean()


def group(function, kinds, matrices, dtype, rows, columns):
    def build(place):
        makers = {"M": torch.randn, "P": lambda *shape: torch.rand(shape) + 0.1}
        drawn = min(rows, 256)
        operands = [
            place(torch.randn(columns).to(dtype))
            if kind == "V"
            else place(makers[kind](drawn, columns).to(dtype)).repeat(rows // drawn, 1)
            for kind in kinds
        ]
        if function is kernels.transposed_add:
            operands[0] = operands[0].view(columns, rows)
        return lambda: function(*operands)

    moved, name = matrices * rows * columns * dtype.itemsize, f"{function.__name__}, {short(dtype)}"
    return Case(name, build, 1e-3 if dtype == SINGLE else 5e-2, moved, "GB/s")


def contraction(name, function, shapes, dtype, operations, *, backward=False):
    def build(place):
        operands = [place((torch.randn(shape) / 4).to(dtype)) for shape in shapes]
        if not backward:
            return lambda: function(*operands)
        operands = [x.requires_grad_() for x in operands]
        return lambda: torch.autograd.grad(y := function(*operands), operands, y.detach())

    tolerance = 1e-3 if dtype == SINGLE else 3e-2
    return Case(f"{name}, {short(dtype)}", build, tolerance, operations, "TFLOP/s")


def contractions(dtype, sizes):
    for n in sizes.sides:
        yield contraction(f"matmul {n}", torch.mm, [(n, n)] * 2, dtype, 2 * n**3)
    n = sizes.sides[0]
    yield contraction(f"linear {n}", F.linear, [(n, n), (n, n), (n,)], dtype, 2 * n**3)
    yield contraction(
        f"transposed matmul {n}", lambda a, b: a.t() @ b, [(n, n)] * 2, dtype, 2 * n**3
    )
    channels = sizes.images[1]
    shapes = [sizes.images, (channels, channels, 3, 3)]
    operations = 2 * math.prod(sizes.images) * channels * 9
    yield contraction(
        "3 x 3 convolution", functools.partial(F.conv2d, padding=1), shapes, dtype, operations
    )
    causal = functools.partial(F.scaled_dot_product_attention, is_causal=True)
    shapes, operations = [sizes.heads] * 3, 2 * math.prod(sizes.heads) * sizes.heads[2]
    yield contraction("causal attention", causal, shapes, dtype, operations)
    yield contraction("with its backward", causal, shapes, dtype, 3.5 * operations, backward=True)


def training(name, make, dtype):
    """`make` gives a classifier, its inputs and their labels."""

    def build(place):
        model, inputs, labels = make()
        model, inputs, labels = place(model.to(dtype)), place(inputs), place(labels)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        return lambda: descend(F.cross_entropy(model(inputs).float(), labels), model, optimizer)

    return Case(f"{name}, {short(dtype)}", build, 2e-3 if dtype == SINGLE else 3e-2)


def llama(dtype, layers, width, batch, length):
    def make():
        tokens, following = torch.randint(8 * width, (2, batch * length))
        return Llama(8 * width, width, layers, length), tokens.view(batch, length), following

    return training(f"Llama of width {width}, {batch * length} tokens", make, dtype)


def convnet(batch, side, width):
    def make():
        layers, channels = [], [3, width, 2 * width, 2 * width, 4 * width]
        for (before, after), stride in zip(pairwise(channels), (1, 2, 1, 2), strict=True):
            layers += [nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after), nn.ReLU()]
        layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels[-1], 10)]
        images = torch.randn(batch, 3, side, side)
        return nn.Sequential(*layers), images, torch.randint(10, (batch,))

    return training(f"convolutional net, {batch} images", make, SINGLE)


def cases(sizes):
    groups = kernels.GROUPS | {column_sums: ("M", 1), total: ("M", 1)}
    for dtype in (SINGLE, HALF):
        yield from (group(work, *form, dtype, *sizes.matrix) for work, form in groups.items())
    for dtype in (SINGLE, HALF):
        yield from contractions(dtype, sizes)
    yield from (llama(*form) for form in sizes.llamas)
    yield convnet(*sizes.pictures)


def sample(result):
    """Some elements of each tensor."""
    parts = result if isinstance(result, tuple) else (result,)
    samples = [
        eb.to_torch(x.detach().flatten()[:: 1 + x.numel() // 9973]).cpu().float() for x in parts
    ]
    return torch.cat(samples)


def measure(case, place, wait, steps, backend=None):
    """The median seconds of a step, and a sample of the second one's result."""
    torch.manual_seed(0)
    step, seconds = case.build(place), []
    for number in range(steps):
        with eb.backend(backend):
            started, result = time.perf_counter(), step()
        wait()
        seconds.append(time.perf_counter() - started)
        if number == 1:
            checked = sample(result)
    return statistics.median(seconds[steps // 3 :]), checked


def rate(case, seconds):
    scale = {"GB/s": 1e9, "TFLOP/s": 1e12}.get(case.unit)
    return (
        f"{case.amount / seconds / scale:,.{case.unit != 'GB/s':d}f} {case.unit}" if scale else ""
    )


def measure_ours(case, device, steps):
    with eb.configure(strict=True):
        backend = device if case.is_program else None
        return measure(case, lambda x: eb.to(x, device), eb.synchronize, steps, backend)


def compare(case, device, rival, steps, samples):
    """A row of the table. `samples` gets torch's result."""
    seconds, actual = measure_ours(case, device, steps)
    wait = torch.get_device_module(rival).synchronize
    native, expected = measure(case, lambda x: x.to(rival), wait, steps)
    samples.append(expected)
    if case.is_rough:
        error, torchs = ((x - samples[-2]).norm() for x in (actual, expected))
        assert error <= 3 * torchs + case.tolerance * expected.norm(), f"{error} beside {torchs}"
    else:
        bound = case.tolerance * expected.abs().max().item()
        torch.testing.assert_close(actual, expected, rtol=0, atol=bound)
    cells = case.name, f"{seconds * 1e3:.3f} ms", rate(case, seconds), f"{native * 1e3:.3f} ms"
    return f"| {' | '.join(cells)} | {native / seconds:.2f}x |"


def run(device, chosen, steps, until=math.inf):
    """Prints a table. Returns the names of the cases that failed, and of those that would have
    started after the monotonic time `until`."""
    torch.backends.cudnn.allow_tf32 = False  # so that both sides compute in float32
    rival = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"| Work | Time | Rate | Native {rival.upper()} | Speed-up |\n|---|--:|--:|--:|--:|")
    failed, late, samples = [], [], []
    for case in chosen:
        if time.monotonic() > until:
            late.append(case.name)
            continue
        try:
            print(compare(case, device, rival, steps, samples), flush=True)
        except Exception:
            print(traceback.format_exc(limit=-2), flush=True)
            failed.append(case.name)
        eb.empty_cache()
    return failed, late


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", default="gpu")
    parser.add_argument("--only", default="", help="the cases whose names contain this")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to try it out")
    given = parser.parse_args()
    eb.set_backend(None)
    sizes = QUICK if given.quick else FULL
    chosen = (case for case in cases(sizes) if given.only in case.name)
    if failed := run(registry.resolve(given.device), chosen, sizes.steps)[0]:
        parser.exit(1, f"failed: {'; '.join(failed)}\n")


if __name__ == "__main__":
    main()

"""A GPU against torch's own CUDA on the same card: fused groups, contractions and training steps.

Each side waits for its GPU after every step, so the host's time counts too.
"""

import argparse
import functools
import statistics
import time
import traceback
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import eagerbackend as eb
from benchmarks import kernels
from benchmarks.models import descend
from eagerbackend._devices import registry

ROWS, COLUMNS = 16384, 8192
HALF, SINGLE = torch.bfloat16, torch.float32


class Case(NamedTuple):
    """`build` takes a function that moves things to the GPU, and returns the step. `amount` is its
    bytes or its floating-point operations."""

    name: str
    build: object
    tolerance: float
    amount: float = 0
    unit: str = ""


def short(dtype):
    return str(dtype).removeprefix("torch.")


def column_sums(x):
    return x.sum(0)


def total(x):
    return x.square().mean()


def group(function, kinds, matrices, dtype, rows):
    def build(place):
        makers = {"M": torch.randn, "P": lambda *shape: torch.rand(shape) + 0.1}
        operands = [
            place(torch.randn(COLUMNS).to(dtype))
            if kind == "V"
            else place(makers[kind](256, COLUMNS).to(dtype)).repeat(rows // 256, 1)
            for kind in kinds
        ]
        if function is kernels.transposed_add:
            operands[0] = operands[0].view(COLUMNS, rows)
        return lambda: function(*operands)

    moved, name = matrices * rows * COLUMNS * dtype.itemsize, f"{function.__name__}, {short(dtype)}"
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


def contractions(dtype):
    n, causal = 4096, functools.partial(F.scaled_dot_product_attention, is_causal=True)
    yield contraction("matmul 4096", torch.mm, [(n, n)] * 2, dtype, 2 * n**3)
    yield contraction("linear 4096", F.linear, [(n, n), (n, n), (n,)], dtype, 2 * n**3)
    yield contraction(
        "transposed matmul 4096", lambda a, b: a.t() @ b, [(n, n)] * 2, dtype, 2 * n**3
    )
    yield contraction("matmul 1024", torch.mm, [(1024, 1024)] * 2, dtype, 2 * 1024**3)
    shapes, operations = [(32, 128, 56, 56), (128, 128, 3, 3)], 2 * 32 * 56**2 * 128**2 * 9
    yield contraction(
        "3 x 3 convolution", functools.partial(F.conv2d, padding=1), shapes, dtype, operations
    )
    shapes, operations = [(4, 16, 2048, 64)] * 3, 2 * 4 * 16 * 2048**2 * 64
    yield contraction("causal attention", causal, shapes, dtype, operations)
    yield contraction("with its backward", causal, shapes, dtype, 3.5 * operations, backward=True)


def training(name, make, dtype=SINGLE):
    """`make` gives a model, a batch, and the loss as a function of them."""

    def build(place):
        model, batch, loss_of = make()
        model, batch = place(model.to(dtype)), place(batch)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        return lambda: descend(loss_of(model, batch), model, optimizer)

    return Case(f"{name}, {short(dtype)}", build, 2e-3 if dtype == SINGLE else 3e-2)


def llama(width, batch, length):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=8 * width,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=4,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 128,
        use_cache=False,
    )
    tokens = torch.randint(config.vocab_size, (batch, length))
    return LlamaForCausalLM(config), tokens, lambda model, x: model(input_ids=x, labels=x).loss


def convnet():
    layers = []
    for before, after, stride in ((3, 64, 1), (64, 128, 2), (128, 128, 1), (128, 256, 2)):
        layers += [nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10))
    return model, torch.randn(128, 3, 32, 32), lambda model, x: model(x).logsumexp(1).mean()


def cases(rows=ROWS):
    groups = kernels.GROUPS | {column_sums: ("M", 1), total: ("M", 1)}
    for dtype in (SINGLE, HALF):
        yield from (group(function, *form, dtype, rows) for function, form in groups.items())
    for dtype in (SINGLE, HALF):
        yield from contractions(dtype)
    yield training("Llama of width 256, 512 tokens", lambda: llama(256, 4, 128))
    for dtype in (SINGLE, HALF):
        yield training("Llama of width 1024, 4096 tokens", lambda: llama(1024, 8, 512), dtype)
    yield training("convolutional net, 128 images", convnet)


def sample(result):
    """Some elements of each tensor."""
    parts = result if isinstance(result, tuple) else (result,)
    samples = [
        eb.to_torch(x.detach().flatten()[:: 1 + x.numel() // 9973]).cpu().float() for x in parts
    ]
    return torch.cat(samples)


def measure(case, place, wait, steps):
    """The median seconds of a step, and a sample of the second one's result."""
    torch.manual_seed(0)
    step, seconds = case.build(place), []
    for number in range(steps):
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


def compare(case, device):
    ours = functools.partial(measure, case, lambda x: eb.to(x, device), eb.synchronize)
    if device._collected is not None:
        return ours(3) and f"| {case.name} | not timed |"
    with eb.configure(strict=True):
        seconds, actual = ours(15)
    native, expected = measure(case, lambda x: x.cuda(), torch.cuda.synchronize, 15)
    bound = case.tolerance * expected.abs().max().item()
    torch.testing.assert_close(actual, expected, rtol=0, atol=bound)
    cells = case.name, f"{seconds * 1e3:.3f} ms", rate(case, seconds), f"{native * 1e3:.3f} ms"
    return f"| {' | '.join(cells)} | {native / seconds:.2f}x |"


def run(device, only=""):
    """Prints a table, and returns the names of the cases that failed."""
    torch.backends.cudnn.allow_tf32 = False  # so that both sides compute in float32
    print("| Work | Time | Rate | Native CUDA | Speed-up |\n|---|--:|--:|--:|--:|")
    failed = []
    # Recording computes on the CPU, and these kernels do not depend on the number of rows.
    for case in cases(ROWS if device._collected is None else ROWS // 8):
        if only in case.name:
            try:
                print(compare(case, device), flush=True)
            except Exception:
                traceback.print_exc(limit=-2)
                failed.append(case.name)
            eb.empty_cache()
    return failed


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", default="gpu")
    parser.add_argument("--only", default="", help="the cases whose names contain this")
    given = parser.parse_args()
    eb.set_backend(None)
    if failed := run(registry.resolve(given.device), given.only):
        parser.exit(1, f"failed: {'; '.join(failed)}\n")


if __name__ == "__main__":
    main()

"""Fused groups of float32 ops, against native eager and torch.compile."""

import math

import torch

import eagerbackend as eb
from benchmarks.measure import Contestant, race

SIDES = {"100": 10, "10K": 100, "1M": 1024, "16M": 4096}


def gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def arithmetic(a, b):
    return ((a + b) * (a - b) * 0.3 + a) * b - 1.5


def swiglu(gate, value):
    return gate * torch.sigmoid(gate) * value


def bias_relu(x, bias):
    return (x + bias).relu()


def adam(parameter, grad, mean, square):
    mean.mul_(0.9).add_(grad, alpha=0.1)
    square.mul_(0.999).addcmul_(grad, grad, value=0.001)
    return parameter.addcdiv_(mean, (square.sqrt() / 0.3).add_(1e-8), value=-1e-3)


def transposed_add(a, b):
    return a.t() + b


def rms_norm(x, weight):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight


def scaled_softmax(x):
    return (x * 0.125).softmax(-1)


# Each group's operands (a Matrix, a Positive one, a Vector), and how many matrices it must move.
GROUPS = {
    gelu: ("M", 2),
    arithmetic: ("MM", 3),
    swiglu: ("MM", 3),
    bias_relu: ("MV", 2),
    adam: ("MMMP", 7),
    transposed_add: ("MM", 3),
    rms_norm: ("MV", 2),
    scaled_softmax: ("M", 2),
}


def operands(kinds, side, device):
    torch.manual_seed(0)
    makers = {"M": torch.randn, "P": torch.rand, "V": lambda *shape: torch.randn(shape[1])}
    tensors = [makers[kind](side, side) for kind in kinds]
    return [eb.Tensor(t, device) for t in tensors] if device else tensors


def contestant(function, kinds, side, device=None, **options):
    tensors = operands(kinds, side, device)
    return Contestant(lambda: function(*tensors), device, options)


def copy_bandwidth(side):
    """Bytes a second, read plus written, of torch's copy into memory that is already there."""
    source, target = torch.randn(2, side, side)
    copy = {"native": Contestant(lambda: target.copy_(source))}
    return 2 * source.nbytes / race(copy, tolerance=0)["native"]["seconds"]


def run(device, sizes, with_inductor, with_unfused=True, **timing):
    """`timing` is for `race`."""
    rows = []
    for size in sizes:
        side = SIDES[size]
        limit = copy_bandwidth(side)
        for function, (kinds, matrices) in GROUPS.items():
            contestants = {
                "native": contestant(function, kinds, side),
                "fused": contestant(function, kinds, side, device),
            }
            if with_unfused:
                contestants["unfused"] = contestant(function, kinds, side, device, fuse=False)
            if with_inductor:
                contestants["inductor"] = contestant(
                    torch.compile(function, dynamic=False), kinds, side
                )
            times = race(contestants, tolerance=1e-4, **timing)
            moved = matrices * 4 * side**2 / times["fused"]["seconds"]
            rows.append(
                {"name": function.__name__, "size": size, "times": times}
                | {"bytes_per_second": moved, "copy_bytes_per_second": limit}
            )
    return rows

"""The cost of one small op, and how time and memory grow with more elements and more ops."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import eagerbackend as eb
from benchmarks.measure import Contestant, race

CHAIN = 20


class Shell(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError


class EmptyMode(TorchDispatchMode):
    """The floor for any backend written in Python: it only returns a wrapper."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return torch.Tensor._make_wrapper_subclass(Shell, args[0].shape, dtype=args[0].dtype)


def chain(x, y, count):
    for _ in range(count // 2):
        x = (x + y) * y
    return x


def contestants(side, count, device):
    torch.manual_seed(0)
    x, y = torch.rand(2, side, side) * 0.9
    ours = eb.Tensor(x, device), eb.Tensor(y, device)
    return {
        "native": Contestant(lambda: chain(x, y, count)),
        "fused": Contestant(lambda: chain(*ours, count), device),
        "unfused": Contestant(lambda: chain(*ours, count), device, {"fuse": False}),
    }


def per_op(device):
    runners = contestants(10, CHAIN, device)
    expected = runners["native"].step()

    class Floor(Contestant):
        def active(self):
            return EmptyMode()

    def floor():
        chain(expected, expected, CHAIN)
        return expected

    times = race(runners | {"empty mode": Floor(floor)}, tolerance=1e-5, rounds=21)
    return {name: time | {"seconds": time["seconds"] / CHAIN} for name, time in times.items()}


def growth(device):
    rows = []
    for side, count in ((316, 100), (1000, 100), (316, 1000)):
        runners = contestants(side, count, device)
        del runners["unfused"]
        eb.reset_peak_memory()
        before = eb.memory_info(device).allocated
        times = race(runners, tolerance=1e-4)
        peak = eb.memory_info(device).peak - before
        rows.append({"elements": side**2, "ops": count, "times": times, "peak_bytes": peak})
    return rows

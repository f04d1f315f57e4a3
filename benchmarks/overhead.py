"""The cost of small ops, of new shapes and of threads, and how time and memory grow with work."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import eagerbackend as eb
from benchmarks.kernels import gelu
from benchmarks.measure import Contestant, check, race, race_in_total, summarise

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


def assert_kernels_ran():
    """Handing small ops to native torch would be a way to win that measures nothing."""
    stats = eb.stats()
    assert stats.launches and not stats.fallback_ops, stats


def chains(device):
    """Twenty 10x10 ops, and a read of their sum."""

    def contestant(device):
        torch.manual_seed(0)
        x, y = (eb.Tensor(t, device) if device else t for t in torch.rand(2, 10, 10) * 0.9)
        return Contestant(lambda: chain(x, y, CHAIN).sum().item(), device, reads=True)

    runners = {"native": contestant(None), "fused": contestant(device)}
    times = race(runners, tolerance=1e-4, rounds=41)
    assert_kernels_ran()
    return {"twenty 10x10 ops, then a read": times}


def new_shapes(device, rounds=10, times=50):
    """Six ops on `(n, 64)` and a read, where n rises from 100 by one at each step."""

    def contestant(device):
        torch.manual_seed(0)
        tensors = torch.randn(110 + rounds * times, 64), torch.randn(64), torch.randn(64)
        rows, scale, bias = (eb.Tensor(t, device) if device else t for t in tensors)
        lengths = itertools.count(100)

        def step():
            y = (rows[: next(lengths)] * scale + bias).relu()
            return (y - y.mean(1, keepdim=True)).amax(0).tolist()

        return Contestant(step, device, reads=True)

    runners = {"native": contestant(None), "fused": contestant(device)}
    measured = race_in_total(runners, tolerance=1e-4, rounds=rounds, times=times)
    assert_kernels_ran()
    return {"six ops on (n, 64), with a new n each time": measured}


def threads(device, side=2048, repeats=4):
    """Two jobs of large kernels on one core each: in turn on one thread, and at once on two."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    inputs = torch.randn(side, side), torch.randn(side, side)
    expected = [gelu(x) for x in inputs]

    def measure(device):
        def job(x):
            with eb.backend(device):
                for _ in range(repeats):
                    result = gelu(x)
                    eb.synchronize(result)
            return result

        own = [eb.Tensor(x, device) if device else x for x in inputs]
        pool = {"initializer": torch.set_num_threads, "initargs": (1,)}
        with ThreadPoolExecutor(1, **pool) as one, ThreadPoolExecutor(2, **pool) as two:
            check(list(two.map(job, own)), expected, 1e-4)
            in_turn = Contestant(lambda: list(one.map(job, own)))
            at_once = Contestant(lambda: list(two.map(job, own)))
            turns = [(in_turn.run()[0], at_once.run()[0]) for _ in range(10)][1:]
        apart, together = map(summarise, zip(*turns, strict=True))
        return {"in turn": apart, "at once": together}

    return {"native": measure(None), "ours": measure(device)}

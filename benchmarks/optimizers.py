"""An optimizer's step over many small parameters, where the cost of each op decides."""

import functools
import itertools

import torch

import eagerbackend as eb
from benchmarks.measure import Contestant, check, race

OPTIMIZERS = {
    "SGD with momentum": functools.partial(torch.optim.SGD, momentum=0.9),
    "Adam": torch.optim.Adam,
    "AdamW": torch.optim.AdamW,
}
FORMS = {"default": {}, "foreach": {"foreach": True}, "fused": {"fused": True}}
SHAPES = (16, 16), (16,)


def contestant(build, options, count, device):
    """With its parameters."""
    torch.manual_seed(0)
    with eb.backend(device):
        shapes = itertools.islice(itertools.cycle(SHAPES), count)
        parameters = [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        return Contestant(build(parameters, lr=1e-2, **options).step, device), parameters


def run(device, count=5000):
    def values(parameters):
        return torch.cat([eb.to_torch(p.detach()).flatten() for p in parameters])

    def measure(build, options):
        native, expected = contestant(build, options, count, None)
        ours, actual = contestant(build, options, count, device)
        times = race({"native": native, "fused": ours}, tolerance=None)
        check(values(actual), values(expected), 1e-5)
        eb.reset_stats()
        ours.run()
        stats = eb.stats()
        natively = sum(stats.library_calls.values()) + sum(stats.fallback_ops.values())
        return {"times": times, "launches": stats.launches, "native calls": natively}

    return {
        f"{name}, {form}": measure(build, options)
        for name, build in OPTIMIZERS.items()
        for form, options in FORMS.items()
    }

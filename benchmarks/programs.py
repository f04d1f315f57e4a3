"""Whole programs: steady-state time and flushes."""

import contextlib
import sys

import torch

import eagerbackend as eb
from benchmarks import arrays, models, more_arrays, more_models, quantized, variety, workloads
from benchmarks.measure import Contestant, race, race_in_total, warm_up


def programs_in(module):
    return {name[5:]: work for name, work in vars(module).items() if name.startswith("work_")}


MODELS, MORE_MODELS = programs_in(models), programs_in(more_models)
ARRAYS, MAIN, VARIETY, QUANTIZED = map(programs_in, (arrays, workloads, variety, quantized))
ARRAYS |= programs_in(more_arrays)
ALL = MODELS | MORE_MODELS | QUANTIZED | ARRAYS | MAIN | VARIETY
TRAINING = [name for name in ALL if name.endswith(("_train", "_rollout"))]

# Programs whose lengths or mask counts change. The first two stop before a length comes again.
CHANGING = {
    "sentiment": {"rounds": 37},
    "chat": {"rounds": 22},
    "distilgpt2_generate": {"rounds": 9},
    "mandelbrot": {"rounds": 20, "drifts": True},
    "ising": {"rounds": 20, "drifts": True},
    "bouncing_particles": {"rounds": 20, "drifts": True},
}


class Program(Contestant):
    """Each has its own place in the random stream, so that taking turns changes no result."""

    random_state = None

    @contextlib.contextmanager
    def active(self):
        torch.set_rng_state(self.random_state)
        with super().active():
            yield
        self.random_state = torch.get_rng_state()


def compile_in_place(module):
    """Methods such as `generate` would bypass the wrapper that `torch.compile` returns."""
    module.compile()
    return module


def contestant(name, device=None, compiled=False, **options):
    torch.manual_seed(0)
    with eb.backend(device):
        if compiled and name in MODELS | MORE_MODELS:
            step = ALL[name](compile_in_place)
        else:
            step = torch.compile(ALL[name]()) if compiled else ALL[name]()
        eb.synchronize()
    program = Program(step, device, options)
    program.random_state = torch.get_rng_state()
    return program


def steady_state(name, device, with_inductor, with_unfused):
    print(f"{name}...", file=sys.stderr, flush=True)
    contestants = {"native": contestant(name), "fused": contestant(name, device)}
    if with_unfused:
        contestants["unfused"] = contestant(name, device, fuse=False)
    if with_inductor:
        from torch._inductor import config

        config.fallback_random = True  # the same draws as native torch, so that it can be checked
        torch.compiler.reset()  # programs share code, and with it a limit on recompiles
        contestants["inductor"] = contestant(name, compiled=True)
    if name in CHANGING:
        return race_in_total(contestants, tolerance=1e-3, **CHANGING[name])
    return race(contestants, tolerance=1e-3, rounds=9)


def steady_states(device, names, with_inductor, with_unfused):
    return {name: steady_state(name, device, with_inductor, with_unfused) for name in names}


def kernel_random(device):
    """The two sides draw other numbers, so prices agree to seven standard errors, not in digits."""
    name = "monte_carlo_paths"
    contestants = {
        "native": contestant(name),
        "fused": contestant(name, device, kernel_random=True),
    }
    native, ours = (eb.to_torch(side.run()[1][1]) for side in contestants.values())
    torch.testing.assert_close(ours, native, rtol=0.03, atol=0)  # the standard errors are small
    return {name: race(contestants, tolerance=4e-3, rounds=15)}


def flushes(device, names, steps=3):
    """Counts for one step in the steady state. The flush that ends the step is among them."""
    results = {}
    for name in names:
        ours = contestant(name, device)
        warm_up({"native": contestant(name), "fused": ours}, tolerance=1e-3)
        eb.reset_stats()
        ours.run(steps)
        stats = eb.stats()
        results[name] = {
            "flushes": sum(stats.flush_reasons.values()) / steps,
            "launches": stats.launches / steps,
            "library calls": sum(stats.library_calls.values()) / steps,
            "fallbacks": sum(stats.fallback_ops.values()) / steps,
            "reasons": {reason: n / steps for reason, n in stats.flush_reasons.items()},
        }
    return results

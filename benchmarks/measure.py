"""Timing that is fair to every contestant: they take turns, and all their work is forced."""

import contextlib
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_map_only

import eagerbackend as eb


@dataclass
class Contestant:
    """`step` runs one unit of work, on `device` if there is one."""

    step: Callable
    device: str | None = None
    options: dict = field(default_factory=dict)

    @contextlib.contextmanager
    def active(self):
        with eb.backend(self.device), eb.configure(**self.options):
            yield

    def run(self, times=1):
        """Seconds for each step, and the last result."""
        with self.active():
            started = time.perf_counter()
            for _ in range(times):
                result = self.step()
                if self.device:
                    eb.synchronize()
            return (time.perf_counter() - started) / times, result


def check(actual, expected, tolerance):
    actual = tree_map_only(torch.Tensor, eb.to_torch, actual)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def race(contestants, *, tolerance, warm_up=3, rounds=7, seconds_a_turn=0.04):
    """Each contestant's median seconds a step, and its spread: the quartiles' gap over that.

    The results of the first steps are checked against those of "native".
    """
    for _ in range(warm_up):
        runs = {name: contestant.run() for name, contestant in contestants.items()}
        for _, result in runs.values():
            check(result, runs["native"][1], tolerance)
    times = max(int(seconds_a_turn / runs["native"][0]) // 4, 1)
    del runs, result
    samples = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, contestant in contestants.items():
            time.sleep(0.02)  # the last contestant's threads stop spinning
            if times > 1:
                contestant.run()
            samples[name].append(contestant.run(times)[0])
    return {name: summarise(seconds) for name, seconds in samples.items()}


def summarise(seconds):
    low, median, high = statistics.quantiles(seconds, n=4, method="inclusive")
    return {"seconds": median, "spread": (high - low) / median}

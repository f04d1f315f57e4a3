"""Timing that is fair to every contestant: they take turns, and all their work is forced."""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_map_only

import eagerbackend as eb


class Unavailable(Exception):
    """This machine lacks something that a section needs."""


@dataclass
class Contestant:
    """`step` runs one unit of work, on `device` if there is one. With `reads`, it ends in a read
    that needs all of that work."""

    step: Callable
    device: str | None = None
    options: dict = field(default_factory=dict)
    reads: bool = False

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
                if self.device and not self.reads:
                    eb.synchronize()
            if self.device and self.reads:
                eb.synchronize()
            return (time.perf_counter() - started) / times, result


def check(actual, expected, tolerance):
    actual = tree_map_only(torch.Tensor, eb.to_torch, actual)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def warm_up(contestants, tolerance, steps=3):
    """Checks the first steps against those of "native", unless `tolerance` is None, and returns
    its time for the last."""
    for _ in range(steps):
        seconds, expected = contestants["native"].run()
        for name in [name for name in contestants if name != "native"]:
            try:
                actual = contestants[name].run()[1]
                if tolerance is not None:
                    check(actual, expected, tolerance)
            except Exception as error:
                if name != "inductor":
                    raise
                print(f"torch.compile is left out: {error!r:.300}", file=sys.stderr)
                del contestants[name]
    return seconds


def let_threads_rest(pause=0.02, most_pauses=25):
    """Waits until the last contestant's threads have stopped spinning."""
    for _ in range(most_pauses):
        before = time.process_time()
        time.sleep(pause)
        if time.process_time() - before < pause / 2:
            return


def race(contestants, *, tolerance, rounds=7, seconds_a_turn=0.04, least_steps=1):
    """Each contestant's median seconds a step, and its spread: the quartiles' gap over that."""
    times = max(int(seconds_a_turn / warm_up(contestants, tolerance)) // 4, least_steps)
    samples = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, contestant in contestants.items():
            let_threads_rest()
            if times > 1:
                contestant.run()
            samples[name].append(contestant.run(times)[0])
    return {name: summarise(seconds) for name, seconds in samples.items()}


def race_in_total(contestants, *, tolerance, rounds, times=1, drifts=False):
    """Each contestant's mean seconds over the same steps, for work that differs from step to step.

    A median would hide the rare step that is planned or compiled, so every step after the warm-up
    counts. Each turn's result is checked, unless rounding builds up in the program (`drifts`).
    """
    warm_up(contestants, tolerance)
    totals = dict.fromkeys(contestants, 0.0)
    compiles = eb.stats().compiles
    for _ in range(rounds):
        results = {}
        for name, contestant in contestants.items():
            let_threads_rest()
            seconds, results[name] = contestant.run(times)
            totals[name] += seconds
        if not drifts:
            check(results["fused"], results["native"], tolerance)
    if compiles := eb.stats().compiles - compiles:
        print(f"{compiles} compiles were timed; a second run has them cached", file=sys.stderr)
    return {name: {"seconds": total / rounds, "spread": None} for name, total in totals.items()}


def summarise(seconds):
    low, median, high = statistics.quantiles(seconds, n=4, method="inclusive")
    return {"seconds": median, "spread": (high - low) / median}

"""A long run with changing shapes, large results and unread chains. It fails unless the process's
memory, mappings and descriptors level off and the cost of an op stays the same."""

import argparse
import collections
import os
import random
import re
import statistics
import sys
import time
from pathlib import Path

import torch

import eagerbackend as eb
from benchmarks.report import table

STAGES = 10
OPS_A_ROUND = 100
# How far the last stages may be above the middle ones: a factor, and an allowance.
SLACK = {
    "Resident MiB": (1.1, 32),
    "Mappings": (1.1, 64),
    "Descriptors": (1, 4),
    "us an op": (1.5, 0),
}


def one_round(number, state, unread):
    """`OPS_A_ROUND` aten calls. Shapes outnumber what any of the caches can hold."""
    rows, columns = random.Random(number // 4).choices(range(2, 121), k=2)
    x, bias = torch.full((rows, columns), number % 7 / 8), torch.ones(columns)
    for _ in range(26):
        x = (x + bias).mul_(0.5).relu()
    state[:rows, :columns].add_(x, alpha=0)
    dropped = x
    for _ in range(7):
        dropped = dropped * 2 - 1
    unread.append(dropped)
    total = (x - 1).abs().sum().item()
    assert total < 1e-3 * x.numel(), f"round {number} gave {total}"
    if number % 50 == 0:
        large = torch.ones(random.randint(1 << 20, 1 << 23)) * 3
        assert large[-1].item() == 3


def usage():
    status = Path("/proc/self/status").read_text()
    return {
        "Resident MiB": int(re.search(r"VmRSS:\s*(\d+)", status)[1]) >> 10,
        "Mappings": len(Path("/proc/self/maps").read_text().splitlines()),
        "Descriptors": len(os.listdir("/proc/self/fd")),
    }


def soak(device, ops):
    random.seed(0)
    rounds, stages = ops // OPS_A_ROUND // STAGES, []
    with eb.backend(device):
        state, unread = torch.zeros(120, 120), collections.deque(maxlen=200)
        for stage in range(STAGES):
            eb.reset_stats()
            started = time.perf_counter()
            for number in range(stage * rounds, (stage + 1) * rounds):
                one_round(number, state, unread)
            seconds = time.perf_counter() - started - eb.stats().compile_seconds
            cost = round(seconds / rounds / OPS_A_ROUND * 1e6)
            stages.append(usage() | {"us an op": cost, "Compiles": eb.stats().compiles})
        assert not state.any()
    return stages


def growing(stages):
    def level(name, part):
        return statistics.median(stage[name] for stage in part)

    return [
        name
        for name, (factor, allowance) in SLACK.items()
        if level(name, stages[-3:]) > factor * level(name, stages[3:6]) + allowance
    ]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("devices", nargs="*", default=["cpu", "vulkan"])
    parser.add_argument("--ops", type=int, default=1_000_000)
    given, failures = parser.parse_args(), []
    for device in given.devices:
        stages = soak(device, given.ops)
        rows = [
            [f"{(i + 1) * given.ops // STAGES:,}", *map(str, stage.values())]
            for i, stage in enumerate(stages)
        ]
        print(table([f"Ops on {device}", *stages[0]], rows), flush=True)
        failures += [f"{name} keeps growing on {device}" for name in growing(stages)]
    return "\n".join(failures) or None


if __name__ == "__main__":
    sys.exit(main())

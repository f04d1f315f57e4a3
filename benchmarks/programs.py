"""Whole programs: steady-state time, and in fresh processes the first step and peak memory."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import eagerbackend as eb
from benchmarks import variety, workloads
from benchmarks.measure import Contestant, race


def programs_in(module):
    return {name[5:]: work for name, work in vars(module).items() if name.startswith("work_")}


MAIN, VARIETY = programs_in(workloads), programs_in(variety)


def contestant(name, device=None, compiled=False, **options):
    """Each has its own place in the random stream, so that taking turns changes no result."""
    with eb.backend(device):
        work = (MAIN | VARIETY)[name]()
        eb.synchronize()
    work = torch.compile(work) if compiled else work
    state = torch.get_rng_state()

    def step():
        nonlocal state
        torch.set_rng_state(state)
        result = work()
        state = torch.get_rng_state()
        return result

    return Contestant(step, device, options)


def steady_state(name, device, with_inductor):
    contestants = {
        "native": contestant(name),
        "fused": contestant(name, device),
        "unfused": contestant(name, device, fuse=False),
    }
    if with_inductor:
        contestants["inductor"] = contestant(name, compiled=True)
    return race(contestants, tolerance=1e-3, rounds=9)


def report_first_steps(name, device):
    runner = contestant(name, device or None)
    first, _ = runner.run()
    runner.run(4)
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    print(json.dumps({"seconds": first, "peak_bytes": peak, "compiles": eb.stats().compiles}))


def in_fresh_process(name, device, **options):
    variables = {f"EAGERBACKEND_{option.upper()}": value for option, value in options.items()}
    command = [sys.executable, "-m", "benchmarks.programs", name, device]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def first_steps(name, device):
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as other:
        return {
            "native": in_fresh_process(name, ""),
            "cold": in_fresh_process(name, device, cache_dir=cache),
            "warm": in_fresh_process(name, device, cache_dir=cache),
            "background": in_fresh_process(name, device, cache_dir=other, compile="background"),
        }


if __name__ == "__main__":
    report_first_steps(*sys.argv[1:])

"""Runs an ordinary torch program natively and on the backend: `demo.py [device]`."""

import statistics
import sys
import time

import torch
from allocator import restart_keeping_freed_memory

import eagerbackend as eb


def oscillators(steps=5):
    """Eight million damped pendulums, and their mean energy."""
    torch.manual_seed(0)
    angle, speed = torch.rand(2, 1 << 23)
    while True:
        for _ in range(steps):
            speed = speed - 0.01 * (torch.sin(angle) + 0.1 * speed * speed.abs())
            angle = angle + 0.01 * speed
        yield (0.5 * speed**2 + 1 - torch.cos(angle)).mean().item()


def measure():
    program, energies, seconds = oscillators(), [], []
    for _ in range(6):
        started = time.perf_counter()
        energies.append(next(program))
        seconds.append(time.perf_counter() - started)
    return energies, statistics.median(seconds[2:])  # the first passes compile


restart_keeping_freed_memory()  # or most of native torch's time would be page faults
expected, native_seconds = measure()
eb.set_backend(sys.argv[1] if len(sys.argv) > 1 else "cpu")
actual, our_seconds = measure()

difference = max(abs(a - b) for a, b in zip(actual, expected, strict=True))
agreement = "agree" if difference < 1e-5 else "DISAGREE"
print(f"The results {agreement}: the largest difference is {difference:.1e}.")
print(f"Native torch takes {native_seconds * 1e3:.0f} ms a pass, and {eb.get_backend()} ", end="")
print(f"{our_seconds * 1e3:.0f} ms: a speed-up of {native_seconds / our_seconds:.1f}x.")
print("Both have an allocator that keeps freed memory, as in the benchmarks.\n")
print(eb.stats())
sys.exit(agreement != "agree")

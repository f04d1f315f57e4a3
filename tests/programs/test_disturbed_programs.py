"""Seeded random programs, with signals, threads and failed allocations at random points.

Each step is one torch call on small whole numbers, so it has happened or it has not, and results
are exact. Set DISTURBED_SEEDS for a longer run.
"""

import contextlib
import os
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import eagerbackend as eb
from tests.support import ROOT, handling, memory_left

SEEDS = range(int(os.environ.get("DISTURBED_SEEDS", 2)))
PACKAGE = str(ROOT / "eagerbackend")
STEPS = [
    lambda x, y: x.add_(1),
    lambda x, y: x.sub_(y) if x is not y else x,
    lambda x, y: x.copy_(y),
    lambda x, y: x.zero_(),
    lambda x, y: x + y,
    lambda x, y: y.flip(0),
    lambda x, y: x + y.median(),
    lambda x, y: x.cumsum_(0),
    lambda x, y: (y.tolist(), x)[1],
]
both_paths = pytest.mark.parametrize("fast_path", [True, False], ids=["c++", "python"])


def program(seed, length=12):
    chance = random.Random(seed)
    return [(chance.choice(STEPS), chance.randrange(3), chance.randrange(3)) for _ in range(length)]


def start(device=None):
    rows = [torch.arange(4) * (i + 1) for i in range(3)]
    return rows if device is None else [eb.Tensor(row, device) for row in rows]


def apply(tensors, step):
    function, target, other = step
    tensors[target] = function(tensors[target], tensors[other])


def values(tensors):
    return [t.tolist() for t in tensors]


def after(state, step):
    tensors = [torch.tensor(row) for row in state]
    apply(tensors, step)
    return values(tensors)


def outcome(steps, state=None):
    state = state or values(start())
    for step in steps:
        state = after(state, step)
    return state


@contextlib.contextmanager
def signalled_at(line):
    """Counts the lines of the package and of the program, and raises a signal at one of them."""
    count = [0]

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE) and frame.f_code is not apply.__code__:
            return None
        count[0] += event == "line"
        if event == "line" and count[0] == line:
            signal.raise_signal(signal.SIGUSR1)
        return trace

    sys.settrace(trace)
    try:
        yield count
    finally:
        sys.settrace(None)


def random_lines(seed, device, trials):
    for _ in range(3):  # the first runs plan and compile
        tensors = start(device)
        with signalled_at(0) as count:
            for step in program(seed):
                apply(tensors, step)
            values(tensors)
    return random.Random(seed).choices(range(1, count[0] + 1), k=trials)


@both_paths
@pytest.mark.parametrize("seed", SEEDS)
def test_after_ctrl_c_a_call_has_happened_once_or_not_at_all(device, seed, fast_path):
    steps = program(seed)
    with eb.configure(fast_path=fast_path), handling(signal.SIGUSR1, signal.default_int_handler):
        for line in random_lines(seed, device, 40):
            tensors, done = start(device), []
            with contextlib.suppress(KeyboardInterrupt), signalled_at(line):
                for step in steps:
                    apply(tensors, step)
                    done.append(step)
                values(tensors)
            assert values(tensors) in (outcome(done), outcome(steps[: len(done) + 1])), line
    assert eb.stats().launches > 0


@both_paths
@pytest.mark.parametrize("seed", SEEDS)
def test_a_signal_handler_may_read_and_write_tensors(device, seed, fast_path):
    steps, signals, seen = program(seed), eb.Tensor(torch.zeros(4, dtype=int), device), []

    def handler(*_):
        seen.append(values(tensors))
        signals.add_(1)

    with eb.configure(fast_path=fast_path), handling(signal.SIGUSR1, handler):
        for line in random_lines(seed, device, 40):
            tensors = start(device)
            with signalled_at(line):
                for step in steps:
                    apply(tensors, step)
                result = values(tensors)
            assert result == outcome(steps), line
    states = [outcome(steps[:count]) for count in range(len(steps) + 1)]
    assert seen and all(state in states for state in seen)
    assert signals.tolist() == [len(seen)] * 4


@both_paths
@pytest.mark.parametrize("seed", SEEDS)
def test_threads_work_on_rows_of_one_storage(device, seed, fast_path):
    rounds, steps = 15, program(seed)

    def work(thread):
        results = []
        for _ in range(rounds):
            tensors = start(device)
            tensors[0] = shared[thread].copy_(tensors[0])
            for step in steps:
                apply(tensors, step)
            results.append(values(tensors))
        return results

    shared, interval = eb.Tensor(torch.zeros(3, 4, dtype=int), device), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        # Threads cut and join each other's work anywhere, which would need a kernel for each way.
        with eb.configure(fast_path=fast_path, fuse=seed % 2 == 0, compile="background"):
            results = list(ThreadPoolExecutor(3).map(work, range(3)))
    finally:
        sys.setswitchinterval(interval)
    assert results == [[outcome(steps)] * rounds] * 3


def check_right_or_lost(tensors, expected):
    for t, row in zip(tensors, expected, strict=True):
        with contextlib.suppress(torch.OutOfMemoryError):
            assert t.tolist() == row
    assert [t.zero_().tolist() for t in tensors] == [[0] * 4] * 3


@pytest.mark.parametrize("seed", SEEDS)
def test_failed_allocations_give_right_values_or_errors(device, seed):
    failures = 0
    for left in range(0, 400, 16):
        tensors, done = start(device), []
        with eb.configure(compile="background"), memory_left(device, left):
            for step in [(STEPS[4], 0, 1), (STEPS[8], 0, 0), *program(seed)]:
                try:
                    apply(tensors, step)
                    done.append(step)
                except torch.OutOfMemoryError:
                    failures += 1
        check_right_or_lost(tensors, outcome(done))
    assert failures


@both_paths
@pytest.mark.parametrize("seed", SEEDS)
def test_an_impossible_tensor_spoils_nothing_else(seed, fast_path):
    steps, chance = program(seed), random.Random(seed)
    for place in chance.sample(range(len(steps)), 3) * 3:
        tensors = start("cpu")
        with eb.configure(fast_path=fast_path):
            for position, step in enumerate(steps):
                if position == place:
                    too_large = tensors[1].expand(1 << 44, 4) * 0
                    with pytest.raises(torch.OutOfMemoryError):
                        tensors[0].add_(too_large[0])
                apply(tensors, step)
            assert [t.tolist() for t in tensors] == outcome(steps)
            with pytest.raises(torch.OutOfMemoryError):
                too_large[0].tolist()

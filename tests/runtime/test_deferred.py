"""Deferred work beside threads, signals, failures and changing settings."""

import contextlib
import gc
import signal
import sys
import threading
import time

import pytest
import torch

import eagerbackend as eb
from eagerbackend._compiler import notices
from tests.support import handling, never_seen


def test_a_write_beside_another_threads_native_op_waits_for_pending_readers():
    whole = eb.Tensor(torch.ones(2, 1200, 1200))
    corner, matrix = whole[1, 0, :2], whole[0]
    for busy in (lambda: (matrix @ matrix)[0, 0].item(), lambda: matrix.sort()):
        start = corner.add_(0).tolist()
        before = corner + 0
        other = threading.Thread(target=lambda busy=busy: [busy() for _ in range(4)])
        other.start()
        time.sleep(0.02)
        corner.add_(1)
        other.join()
        assert before.tolist() == start and corner.tolist() == [n + 1 for n in start]


def test_a_signal_handler_that_reads_during_a_compile_runs_nothing_twice(cold, monkeypatch):
    weights, seen, wait = eb.Tensor(torch.zeros(2)), [], notices.wait

    def signalled(*arguments):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGUSR1)
        wait(*arguments)

    weights.add_(never_seen(weights + 1) + 1)
    monkeypatch.setattr(notices, "wait", signalled)
    with handling(signal.SIGUSR1, lambda *_: seen.append(weights.tolist())):
        assert weights.tolist() == [1, 1]
    assert seen == [[1, 1]] and weights.tolist() == [1, 1]


@pytest.mark.parametrize(
    "overwrite",
    [
        lambda t: t.copy_(torch.tensor([5.0, 5.0])),
        lambda t: t.fill_(5),
        lambda t: t.zero_().add_(5),
        lambda t: torch.add(torch.ones(2), 4, out=t),
        lambda t: torch.cumsum(torch.tensor([5.0, 0.0]), 0, out=t),
        lambda t: t.uniform_(5, 5),
    ],
)
@pytest.mark.parametrize("is_seen", [True, False])
def test_overwriting_heals_a_result_that_could_not_be_computed(overwrite, is_seen):
    eb.set_backend("cpu")
    too_large = torch.ones(1 << 46)
    result = too_large[:2] + 1
    if is_seen:
        with pytest.raises(torch.OutOfMemoryError):
            result.tolist()
        result[:1].fill_(0)
        with pytest.raises(torch.OutOfMemoryError):
            result.tolist()
    overwrite(result)
    assert result.tolist() == [5, 5]


def test_the_default_dtype_at_the_call_counts(cold):
    whole_numbers = eb.to(torch.tensor([1, 2]), "cpu")
    with eb.configure(compile="background"):
        torch.set_default_dtype(torch.float64)
        try:
            thirds = never_seen(whole_numbers) / 3
        finally:
            torch.set_default_dtype(torch.float32)
        assert thirds.tolist() == [0, -1 / 3]


def test_random_state_is_restored_from_any_copy(device):
    eb.set_backend(device)
    state, generator = torch.get_rng_state(), torch.Generator()
    copies = torch.empty_like(state).copy_(state), state.clone(), state + 0
    first = torch.rand(3)
    for kept in copies:
        torch.set_rng_state(kept)
        assert torch.equal(torch.rand(3), first)
        assert torch.equal(torch.rand(3, generator=generator.set_state(kept)), first)


@pytest.mark.parametrize("fast_path", [True, False])
def test_no_interrupt_is_swallowed(fast_path, monkeypatch, request):
    timers, gc.callbacks[:] = gc.callbacks[:], []  # hypothesis leaves one, which would swallow it
    request.addfinalizer(lambda: gc.callbacks.extend(timers))
    eb.set_backend("cpu")
    x, lost = torch.ones(8, 8), []
    monkeypatch.setattr(sys, "unraisablehook", lost.append)
    with eb.configure(fast_path=fast_path), handling(signal.SIGALRM, signal.default_int_handler):
        (x @ x + 1).sum().item()
        gc.collect()  # other tests' finalizers
        for i in range(300):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 1e-3 + i * 3e-6)
                while not lost:
                    assert (x @ x + 1).sum().item() == 576
        signal.setitimer(signal.ITIMER_REAL, 0)
    assert not lost, lost[0].object

"""Injected faults. Each ends in a right answer or a clear exception, with other tensors intact."""

import itertools
import os
import signal
import sys
import threading

import pytest
import torch

import eagerbackend as eb
from eagerbackend._compiler import workers
from eagerbackend._engine import flush
from tests.support import assert_same, run_python

_lengths = itertools.count(11)


def never_seen(x):
    """A chain whose kernel no other test has asked for."""
    for _ in range(next(_lengths)):
        x = x.abs().neg_()
    return x.add_(1)


@pytest.fixture
def cold(tmp_path):
    with eb.configure(cache_dir=tmp_path):
        yield tmp_path


@pytest.mark.parametrize(
    ("program", "reason"),
    [("import os; os.abort()", "crashed"), ("import time; time.sleep(60)", "took more than")],
)
def test_a_broken_compiler_is_a_remembered_fallback(program, reason, cold, monkeypatch):
    monkeypatch.setattr(workers, "_pool", workers._Pool())
    monkeypatch.setattr(workers, "_COMMAND", [sys.executable, "-c", program])
    monkeypatch.setattr(workers, "TIME_LIMIT_SECONDS", 1.0)
    results = [never_seen(x) for x in [eb.Tensor(torch.ones(3))]]
    assert results[0].tolist() == [0, 0, 0]
    assert reason in eb.stats().fallback_reasons["aten.abs.default"]
    assert (eb.stats().compiled_ops, eb.stats().compiles) == (0, 1)
    assert not any(process.alive for process in workers._pool._processes)


def test_background_compilation_runs_natively_meanwhile(cold):
    x = eb.Tensor(torch.ones(3))
    with eb.configure(compile="background"):
        assert x.mul(3).erfc().gt(1).logical_not().tolist() == [True] * 3
        assert "background" in eb.stats().fallback_reasons["aten.erfc.default"]
    eb.reset_stats()
    assert x.mul(3).erfc().gt(1).logical_not().tolist() == [True] * 3
    assert (eb.stats().compiled_ops, eb.stats().compiles) == (4, 0)


def test_damaged_cache_entries_are_compiled_again(tmp_path):
    code = "print((eb.Tensor(torch.ones(2)) * 3).tolist(), eb.stats().compiles)"
    run_python(code=code, EAGERBACKEND_CACHE_DIR=tmp_path)
    (entry,) = tmp_path.iterdir()
    data = bytearray(entry.read_bytes())
    data[len(data) // 2] ^= 1
    entry.write_bytes(data)
    assert run_python(code=code, EAGERBACKEND_CACHE_DIR=tmp_path).stdout == "[3.0, 3.0] 1\n"


def test_a_cache_that_cannot_be_made_warns_once(tmp_path):
    (tmp_path / "file").touch()
    code = (
        "x = eb.Tensor(torch.ones(1)); print(x.neg().item(), x.abs().item(), eb.stats().launches)"
    )
    done = run_python(code=code, EAGERBACKEND_CACHE_DIR=tmp_path / "file/cache")
    assert (done.stdout, done.stderr.count("cannot be saved in /")) == ("-1.0 1.0 2\n", 1)


def test_out_of_memory_spoils_only_what_depends_on_it():
    x = eb.Tensor(torch.ones(1 << 16)).add_(1)
    huge = x.expand(1 << 16, 1 << 16, -1) + x
    derived, bystander = huge[0, 0] + 1, x * 2
    assert bystander[0].item() == 4
    for lost in (huge, derived):
        with pytest.raises(torch.OutOfMemoryError, match=r"aten\.add"):
            lost.view(-1)[0].item()
    assert (x + 1)[0].item() == 3
    unread = x.expand(1 << 16, 1 << 16, -1) * 2
    with pytest.raises(torch.OutOfMemoryError, match=r"aten\.mul"):
        eb.synchronize()
    assert unread.dim() == 3


def test_a_full_device(device, monkeypatch):
    x = eb.Tensor(torch.ones(1000), device)
    eb.empty_cache()

    def full(capacity):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(eb.device_of(x)._pool, "_new_block", full)
        with pytest.raises(torch.OutOfMemoryError, match=device):
            eb.Tensor(torch.ones(1000), device)
        with pytest.raises(torch.OutOfMemoryError):
            (x.add_(1) * 2).tolist()
    assert (x * 2)[0].item() == 4


def test_ctrl_c_during_a_flush_applies_a_write_once(monkeypatch):
    x, launch = eb.Tensor(torch.zeros(4)), flush._launch

    def interrupted(*arguments):
        launch(*arguments)
        os.kill(os.getpid(), signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(flush, "_launch", interrupted)
        eb.synchronize(x.add_(1))
    signal.signal(signal.SIGINT, handler)
    assert x.tolist() == [1] * 4


def test_threads_on_shared_and_separate_tensors(device):
    shared, totals = eb.Tensor(torch.zeros(4, 50), device), []

    def work(row):
        with eb.backend(device):
            own = torch.zeros(50)
            for _ in range(60):
                shared[row].add_(1)
                own = (own + 1).cummax(0).values
            totals.append(own.sum().item())

    threads = [threading.Thread(target=work, args=[row]) for row in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert totals == [3000] * 4
    assert_same(shared, torch.full((4, 50), 60.0))


def test_fork_after_threaded_launches_and_exit_with_work_pending():
    done = run_python(
        code="""
        import os, sys
        eb.set_backend("cpu")
        big, medium = torch.ones(1 << 23) + 1, torch.ones(1 << 20) + 1
        eb.synchronize(big, medium)
        if os.fork() == 0:
            print(eb.get_backend(), (big + 1)[-1].item(), (medium + 1)[-1].item())
            sys.exit()
        assert os.wait()[1] == 0
        pending = big.exp()
        """,
        timeout=60,
    )
    assert (done.stdout, done.stderr) == ("None 3.0 3.0\n", "")


def test_unread_results_do_not_hoard_their_inputs():
    eb.reset_peak_memory()
    before = eb.memory_info().allocated
    means = [eb.Tensor(torch.ones(1 << 20)).mean() for _ in range(100)]
    assert eb.memory_info().peak - before < 80 << 20
    assert [mean.item() for mean in means] == [1] * 100

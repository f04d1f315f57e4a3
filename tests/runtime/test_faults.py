"""Injected faults. Each ends in a right answer or a clear exception, with other tensors intact."""

import os
import signal
import threading

import pytest
import torch

import eagerbackend as eb
from eagerbackend._compiler import disk_cache, notices, workers
from tests.support import assert_same, memory_left, never_seen, run_python, watching_launches


@pytest.mark.parametrize(
    ("program", "reason"),
    [("import os; os.abort()", "crashed"), ("import time; time.sleep(60)", "took more than")],
)
def test_a_broken_compiler_is_a_remembered_fallback(program, reason, cold, monkeypatch):
    (cold / "torch_mlir.py").write_text(program)
    monkeypatch.syspath_prepend(cold)
    monkeypatch.setattr(workers, "_pool", workers._Pool())
    monkeypatch.setattr(workers, "TIME_LIMIT_SECONDS", 1.0 if "sleep" in program else 60.0)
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


def test_a_missing_compiler_is_a_fallback(cold, monkeypatch):
    version = disk_cache.installed_version
    monkeypatch.setattr(
        disk_cache, "installed_version", lambda name: None if "mlir" in name else version(name)
    )
    assert never_seen(eb.Tensor(torch.ones(3))).tolist() == [0, 0, 0]
    assert "torch-mlir is not installed" in eb.stats().fallback_reasons["aten.abs.default"]
    assert eb.stats().compiles == 0


def test_ctrl_c_during_a_compile_leaves_the_work_pending(cold, monkeypatch):
    x, wait = eb.Tensor(torch.ones(3)), notices.wait

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        wait(*arguments)

    y = never_seen(x.add_(1))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(notices, "wait", interrupted)
        y.tolist()
    signal.signal(signal.SIGINT, handler)
    assert (x.tolist(), y.tolist()) == ([2] * 3, [-1] * 3)
    assert eb.stats().compiles == 1 and not eb.stats().fallback_ops


def test_idle_memory_is_given_up_at_the_limit_of_the_address_space():
    code = """
        import resource
        from benchmarks.fresh import resident
        x = eb.Tensor(torch.ones(1 << 10))
        fill = lambda mebibytes: (x.expand(mebibytes << 8, -1) + 1)[-1, -1].item()
        fill(4), fill(4), eb.empty_cache()
        resource.setrlimit(resource.RLIMIT_AS, (resident("VmSize") + (900 << 20),) * 2)
        print(fill(500), fill(600), fill(700))
        try:
            fill(1000)
        except torch.OutOfMemoryError:
            print(fill(100))
    """
    assert run_python(code=code).stdout.split() == ["2.0"] * 4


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


def test_a_full_device(device):
    x = eb.Tensor(torch.ones(1000), device)
    with memory_left(device, 0):
        with pytest.raises(torch.OutOfMemoryError, match=device):
            eb.Tensor(torch.ones(1000), device)
        with pytest.raises(torch.OutOfMemoryError):
            (x.add_(1) * 2).tolist()
    assert (x * 2)[0].item() == 4


def test_ctrl_c_during_a_flush_applies_a_write_once():
    x, handler = eb.Tensor(torch.zeros(4)), signal.signal(signal.SIGINT, signal.default_int_handler)
    interrupted = watching_launches(lambda *given: os.kill(os.getpid(), signal.SIGINT))
    with interrupted, pytest.raises(KeyboardInterrupt):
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
                own = torch.linalg.eigvalsh((own + 1)[:1, None]).repeat(50)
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
        import os, sys, warnings
        warnings.filterwarnings("ignore", ".*multi-threaded")  # Python 3.12 says so of torch too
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


def test_spawn_after_use(device, tmp_path):
    (tmp_path / "parent.py").write_text(f"""if True:
        import torch, torch.multiprocessing as mp, eagerbackend as eb

        def child(x):
            with eb.backend("{device}"):
                return x * 2 + torch.ones(2)

        if __name__ == "__main__":
            eb.set_backend("{device}")
            x = torch.ones(2) + 1
            with mp.get_context("spawn").Pool(1) as pool:
                print(pool.apply(child, [x]).tolist(), (x + 1).tolist())
                pool.close()
                pool.join()
        """)
    done = run_python(tmp_path / "parent.py")
    assert (done.stdout, done.stderr) == ("[5.0, 5.0] [3.0, 3.0]\n", "")


def test_unread_results_do_not_hoard_their_inputs():
    eb.reset_peak_memory()
    before = eb.memory_info().allocated
    means = [eb.Tensor(torch.ones(1 << 20)).mean() for _ in range(100)]
    assert eb.memory_info().peak - before < 80 << 20
    assert [mean.item() for mean in means] == [1] * 100

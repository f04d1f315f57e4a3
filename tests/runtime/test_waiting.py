"""When a program waits for its kernels, and what the compilers do when it does not."""

import os
import threading

import pytest
import torch

import eagerbackend as eb
from eagerbackend._compiler import workers
from eagerbackend._runtime import waiting
from tests.support import never_seen, require_device, run_python


@pytest.fixture
def auto(cold, monkeypatch):
    """With compilers that do nothing until the returned event is set."""
    gate, ask = threading.Event(), workers._Process.ask
    monkeypatch.setattr(workers._Process, "ask", lambda *given: gate.wait() and ask(*given))
    monkeypatch.setattr(waiting, "_spent", 0.0)
    with eb.configure(compile="auto"):
        yield gate
        gate.set()


def new_work(device="cpu"):
    assert never_seen(eb.Tensor(torch.ones(3), device)).tolist() == [0, 0, 0]


def test_waiting_is_the_default():
    code = "from eagerbackend._core import options; print(options.current.compile)"
    assert run_python(code=code, EAGERBACKEND_COMPILE="").stdout == "wait\n"


def test_short_work_runs_as_kernels_at_once(auto, monkeypatch):
    monkeypatch.setattr(waiting, "BUDGET_SECONDS", 100.0)  # the tests share their cores
    auto.set()
    new_work()
    assert eb.stats().compiled_ops and not eb.stats().fallback_ops


def test_the_budget_is_for_the_whole_process(auto, monkeypatch):
    monkeypatch.setattr(waiting, "BUDGET_SECONDS", 0.2)
    new_work()
    waited = eb.stats().compile_seconds
    new_work()
    assert eb.stats().compile_seconds == waited > 0
    assert "background" in eb.stats().fallback_reasons["aten.abs.default"]
    assert (eb.stats().compiled_ops, eb.stats().compiles) == (0, 2)


def test_no_wait_begins_that_the_budget_could_not_see_through(auto, monkeypatch):
    monkeypatch.setattr(waiting, "BUDGET_SECONDS", 0.25)
    results = [never_seen(eb.Tensor(torch.ones(3))) for _ in range(3)]
    eb.synchronize()
    assert (eb.stats().compiles, eb.stats().compile_seconds) == (len(results), 0)


@pytest.mark.parametrize("why", ["strict", "verify", "deterministic", "vulkan", "refbackend"])
def test_what_always_waits(why, auto, monkeypatch):
    monkeypatch.setattr(waiting, "BUDGET_SECONDS", 0.0)
    auto.set()
    device = require_device(why) if why in ("vulkan", "refbackend") else "cpu"
    torch.use_deterministic_algorithms(why == "deterministic")
    try:
        with eb.configure(strict=why == "strict", verify=why == "verify"):
            new_work(device)
    finally:
        torch.use_deterministic_algorithms(False)
    assert eb.stats().compiled_ops and not eb.stats().fallback_ops


def test_work_that_repeats_is_compiled_first(cold, monkeypatch):
    monkeypatch.setattr(workers, "_pool", pool := workers._Pool())
    monkeypatch.setattr(workers, "_MOST_WORKERS", 0)
    x = eb.Tensor(torch.ones(3))
    with eb.configure(compile="background"):
        new_work()
        for _ in range(2):
            x.frac().erfc().sign().expm1().tolist()
        new_work()
    once, repeated, later = pool._waiting
    with monkeypatch.context() as patch:
        patch.setattr(pool, "_threads", 1)
        jobs = pool._next()
    assert jobs == [repeated, once, later]
    pool.close()
    pool._deliver(jobs, workers.CompileError("the test is over"))


def test_compilers_give_way_only_to_a_program_that_goes_on(cold, monkeypatch):
    def niceness():
        eb.explain(eb.Tensor(torch.ones(3)) + 1)
        (process,) = workers._pool._processes
        return os.getpriority(os.PRIO_PROCESS, process._child.pid)

    monkeypatch.setattr(workers, "_pool", workers._Pool())
    monkeypatch.setattr(workers, "_MOST_WORKERS", 1)
    own = niceness()
    with eb.configure(compile="background"):
        new_work()
    assert niceness() > own == os.getpriority(os.PRIO_PROCESS, 0)
    new_work()
    assert niceness() == own
    workers._pool.close()


def test_a_wait_shows_in_the_profiler(cold):
    with torch.profiler.profile() as profile:
        new_work()
    assert "eagerbackend::compile" in [event.name for event in profile.events()]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_gpus_half_product_is_summed_in_float32_while_it_compiles(gpu, dtype, auto):
    x, y = torch.randint(-9, 10, (2, 40, 40)).to(dtype)
    with eb.configure(compile="background"):
        product = eb.to_torch(never_seen(eb.Tensor(x, gpu) @ eb.Tensor(y, gpu)))
    assert "background" in eb.stats().fallback_reasons["aten.mm.default"]
    assert torch.equal(product, 1 - (x.float() @ y.float()).to(dtype).abs())

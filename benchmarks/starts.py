"""What a program pays at its start, each time in a new process."""

import tempfile
import time

import eagerbackend as eb
from benchmarks import fresh
from benchmarks.programs import contestant


def start(name, device, compiled=False, steps=3):
    started = time.perf_counter()
    runner = contestant(name, device, compiled)
    first, _ = runner.run()
    for _ in range(steps - 1):
        runner.run()
    return {
        "total": time.perf_counter() - started,
        "first": first,
        "peak_bytes": fresh.resident("VmHWM"),
        "compiles": eb.stats().compiles,
    }


def with_nothing_built(device, names):
    """Set-up and three steps with the default options."""

    def runs(name):
        fresh.call(start, name, None, False, 1)  # so that both sides find the files in memory
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
            bare = {"environment": {"TORCH_EXTENSIONS_DIR": empty}, "cache_dir": empty}
            ours = fresh.call(start, name, device, **bare)
        return {"native": fresh.call(start, name, None), "ours": ours}

    return {name: runs(name) for name in names}


def first_steps(device, names, with_inductor):
    """With the C++ module built."""

    def runs(name):
        with tempfile.TemporaryDirectory() as cache:
            found = {"native": fresh.call(start, name, None)}
            found |= {k: fresh.call(start, name, device, cache_dir=cache) for k in ("cold", "warm")}
            if with_inductor:
                empty = {"TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache}
                found["inductor"] = fresh.call(start, name, None, True, 1, environment=empty)
        return found

    return {name: runs(name) for name in names}

"""Idle buffers make way for torch's and numpy's own memory."""

import pytest

from tests.support import run_python

START = """
import resource, time
import numpy as np
from benchmarks.fresh import resident
eb.set_backend("cpu")
eb.configure(strict=True)
MIB = 1 << 20

def use_and_drop(count, mebibytes):
    held = [torch.full((mebibytes << 18,), 1.0) for _ in range(count)]
    eb.synchronize()
    small = torch.full((1 << 12,), 1.0)  # it stays, between them
    eb.synchronize()
    return small

use_and_drop(1, 4), eb.empty_cache()
"""
both_pools = pytest.mark.parametrize("fast_path", [0, 1])


@both_pools
@pytest.mark.parametrize("kind, figure", [("RLIMIT_AS", "VmSize"), ("RLIMIT_DATA", "VmData")])
def test_what_fits_natively_under_a_limit_fits(kind, figure, fast_path):
    code = f"""
resource.setrlimit(resource.{kind}, (resident("{figure}") + 560 * MIB, -1))
kept = []
for allocate in (np.zeros, torch.empty):
    kept += use_and_drop(4, 100), use_and_drop(200, 2)
    print(len(allocate(400 * MIB // allocate(1).itemsize)) > 0)
print(sum(x.sum().item() for x in kept))
"""
    done = run_python(code=START + code, EAGERBACKEND_FAST_PATH=fast_path, OMP_NUM_THREADS=1)
    assert done.stdout == "True\nTrue\n16384.0\n"


@both_pools
def test_the_peak_stays_near_what_is_needed(fast_path):
    code = """
before = resident("VmRSS")
kept, arrays = use_and_drop(8, 100), []
for _ in range(24):
    arrays.append(np.ones(25 * MIB, np.uint8))
    time.sleep(0.03)  # the tests share their cores
print((resident("VmHWM") - before) // MIB)
"""
    assert 750 < int(run_python(code=START + code, EAGERBACKEND_FAST_PATH=fast_path).stdout) < 960


@both_pools
def test_a_loop_still_reuses_its_memory(fast_path):
    code = f"""
faults = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_minflt
for _ in range(4):
    before = faults()
    use_and_drop({8 if fast_path else 1}, 100)
    time.sleep(0.05)
print(faults() - before)
"""
    assert int(run_python(code=START + code, EAGERBACKEND_FAST_PATH=fast_path).stdout) < 40

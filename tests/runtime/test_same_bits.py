"""With the default options, a seeded program's results do not depend on what is cached or built."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import eagerbackend as eb
from eagerbackend._core import cpp
from tests.support import run_python

START = """
import hashlib, os
import torch.nn.functional as F
from torch import nn
eb.set_backend("cpu")
torch.manual_seed(0)

def digest(tensors):
    return hashlib.sha256(repr([t.tolist() for t in tensors]).encode()).hexdigest()
"""
# Its parts are what the C++ module has ways of its own for, and loops that the budgets cut.
PROGRAM = """
from eagerbackend._core import cpp
layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
optimizer, results = torch.optim.SGD(layer.parameters(), 0.1), []
for _ in range(3):
    optimizer.zero_grad()
    layer(torch.randn(4, 9, 16)).log_softmax(-1)[..., 0].mean().backward()
    optimizer.step()
results += layer.parameters()

grid = torch.randn(40, 40)
for step in range(4):
    grid[0], grid[1, 1], grid[2, :1] = 0.5, step, grid[3, :1]
    grid[1:] += grid.sum(0) / 99
results.append(grid)

for step in range(20):
    if step == 5 and os.environ.get("LATE"):
        eb.configure(fast_path=True)
    x = torch.randn(1 << 20)
    results.append((x * 2).sum())
    if step % 8 == 0:
        mask = x > 1.6
        results.append((x + 1)[mask].sum())
stats = (digest(results), eb.stats())
print(stats[0], stats[1].launches, stats[1].compiled_ops, sorted(stats[1].flush_reasons.items()))
print(sorted(stats[1].fallback_ops.items()), sorted(stats[1].library_calls.items()))
print(stats[1].compiles > 0, cpp.module is not None)
"""


def test_the_cache_and_the_cpp_module_change_nothing(tmp_path):
    def run(fast_path, **more):
        more |= {"EAGERBACKEND_CACHE_DIR": tmp_path, "EAGERBACKEND_FAST_PATH": fast_path}
        *outcome, state = run_python(code=START + PROGRAM, **more).stdout.splitlines()
        return outcome, state

    cold, state = run(0)
    assert state == "True False" and "memory budget" in cold[0] and "background" not in cold[1]
    has_module = cpp.module is not None
    assert run(int(has_module)) == (cold, f"False {has_module}")
    if has_module:
        assert run(0, LATE=1) == (cold, "False True")


@pytest.mark.long
def test_replicas_with_a_warm_and_a_cold_cache_stay_alike(tmp_path):
    code = f"""
import torch.distributed as dist
rank, size = int(os.environ["RANK"]), int(os.environ["SIZE"])
dist.init_process_group("gloo", f"file://{tmp_path}/meet{{size}}", rank=rank, world_size=size)
net = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(16, 64), nn.GELU()))
optimizer = torch.optim.AdamW(net.parameters())
torch.manual_seed(rank)
for _ in range(10):
    optimizer.zero_grad()
    net(torch.randn(32, 16)).square().mean().backward()
    nn.utils.clip_grad_norm_(net.parameters(), 0.01)
    optimizer.step()
print(digest(net.parameters()), eb.stats().launches > 0)
dist.destroy_process_group()
"""

    def run(rank, size):
        own = {"EAGERBACKEND_CACHE_DIR": tmp_path / str(rank), "GLOO_SOCKET_IFNAME": "lo"}
        return run_python(code=START + code, RANK=rank, SIZE=size, **own).stdout

    run(0, 1)
    with ThreadPoolExecutor() as threads:
        warm, cold = threads.map(run, (0, 1), (2, 2))
    assert warm == cold and warm.endswith("True\n")


def test_gradcheck_on_a_cold_cache(cold):
    """It also runs each backward pass twice, and wants the same bits."""
    x = eb.Tensor(torch.randn(3, 4, dtype=torch.float64)).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: (x.erfc() * x.cosh()).logsumexp(1), x)
    assert eb.stats().compiles and not eb.stats().fallback_ops

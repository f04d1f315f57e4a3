"""Kernels keep their tiles in scratch memory, so they run on threads with any usable stack."""

import pytest

from tests.support import run_python

# Mappings lie next to the thread's stack, where a frame that jumps the guard page would land.
PROGRAM = """
import mmap, threading
import torch.nn.functional as F

def results(put):
    seeded = torch.Generator().manual_seed(0)
    draw = lambda *shape: put(torch.randn(shape, generator=seeded))
    a, b, square = draw(200, 300), draw(300, 260), draw(300, 300)
    heads = [draw(2, 2, 150, 32).requires_grad_() for _ in range(3)]
    attended = F.scaled_dot_product_attention(*heads)
    grads = torch.autograd.grad(attended, heads, attended.detach())
    return [eb.to_torch(t) for t in (a @ b, a[:2] @ b, square + square.t(), attended, *grads)]

def on_backend():
    go.wait()
    found.extend(results(eb.Tensor) for _ in range(2))

expected, found, go = results(lambda t: t), [], threading.Event()
threading.stack_size(128 << 10)
holes = [mmap.mmap(-1, 128 << 10) for _ in range(600)]
threads = [threading.Thread(target=on_backend) for _ in range(2)]
[thread.start() for thread in threads]
zeros = [mmap.mmap(-1, 128 << 10) for _ in range(128)]
with eb.configure(strict=True):
    go.set()
    [thread.join() for thread in threads]
torch.testing.assert_close(found, [expected] * 4, rtol=1e-4, atol=1e-4)
print(sum(len(one) - one[:].count(0) for one in zeros), eb.stats().library_calls)
"""


@pytest.mark.parametrize("fast_path", [0, 1])
def test_tiled_kernels_on_small_stacks(fast_path):
    small = {"OMP_STACKSIZE": "128K", "OMP_NUM_THREADS": 3}
    done = run_python(code=PROGRAM, EAGERBACKEND_FAST_PATH=fast_path, **small)
    assert done.stdout == "0 {}\n"

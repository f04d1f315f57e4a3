"""What each platform has to compute, against its own native torch. The scripts beside this file
run it on the installed wheel."""

import copy
import mmap
import os
import re
from functools import partial

import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import eagerbackend as eb
from benchmarks.llama import Llama
from eagerbackend._core import runtime
from tests.support import (
    BYTE_TYPES,
    DEVICES,
    ROOT,
    assert_identical,
    assert_same,
    check_kernel,
    launches_of,
    require_device,
    run_python,
)

SUMS = {"rtol": 1e-4, "atol": 1e-4}  # whose order is free


def with_gradients(function):
    def program(*operands):
        result = function(*(x.requires_grad_() for x in operands))
        return result.detach(), *torch.autograd.grad(result.square().sum() / 64, operands)

    return program


def rows(x):
    return (x[:, 0].abs() * 3).long() % len(x)


# Each with its operands' shapes. A contraction has to be a kernel's, and not a library call.
CONTRACTIONS = {
    "panels": (with_gradients(lambda x, w, b: F.linear(x, w, b).relu()), (99, 70), (83, 70), (83,)),
    "dots": (F.linear, (3, 301), (70, 301)),
    "stream": (torch.mm, (2, 130), (130, 75)),
    "doubles": (lambda a, b: a.double() @ b.double(), (3, 37, 50), (3, 50, 41)),
    "convolution": (with_gradients(partial(F.conv2d, stride=2)), (2, 9, 13, 13), (20, 9, 3, 3)),
    "winograd": (lambda x, w: F.conv2d(x, w, padding=1), (2, 32, 20, 20), (32, 32, 3, 3)),
    "depthwise": (lambda x, w: F.conv2d(x, w, padding=1, groups=20), (2, 20, 9, 21), (20, 1, 3, 3)),
    "attention": (
        with_gradients(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True)),
        *[(2, 2, 70, 32)] * 3,
    ),
    "bytes": (lambda a, b: torch._int_mm((a * 80).char(), (b * 80).char().t()), (19, 99), (24, 99)),
}
OTHERS = {
    "reductions": (lambda x: (x.sum(0), x.amax(1), x.var(), x.argmin(1)), (301, 1001)),
    "norms": (with_gradients(lambda x, w: F.layer_norm(x, [77], w).log_softmax(1)), (9, 77), (77,)),
    "scans": (lambda x: x.cumsum(1) * 2, (5, 333)),
    "pooling": (with_gradients(lambda x: F.max_pool2d(x, 3, 2, 1)), (2, 5, 17, 19)),
    "images": (lambda x: F.interpolate(x, (21, 30), mode="bilinear") + 1, (1, 3, 12, 14)),
    "indexing": (lambda x: x[rows(x)] + x.index_add(0, rows(x), x), (40, 33)),
    "shaping": (lambda x: torch.cat([F.pad(x, (2, 1)).roll(3, 1), x.flip(0)], 1).t() * 2, (9, 35)),
    "complex": (lambda a, b: (torch.complex(a, b).exp() * torch.complex(b, a)).abs(), (99,), (99,)),
    "losses": (with_gradients(lambda x: F.cross_entropy(x, rows(x))), (12, 50)),
}


@pytest.mark.parametrize("name", CONTRACTIONS | OTHERS)
def test_a_family_of_ops(name, device):
    function, *shapes = (CONTRACTIONS | OTHERS)[name]
    with launches_of() as launches:
        check_kernel(function, *(torch.randn(s) / 4 for s in shapes), device=device, **SUMS)
    assert any(kernel.contraction for kernel, _ in launches) or name in OTHERS or device != "cpu"


@pytest.mark.parametrize("dtype", BYTE_TYPES)
def test_products_of_any_bytes(dtype, strict):
    a, b = torch.randint(256, (5, 200)).to(dtype), torch.randint(-128, 128, (24, 200)).char()
    assert_identical(torch._int_mm(eb.Tensor(a), eb.Tensor(b).t()), a.int() @ b.int().t())


def test_a_recurrent_layer(device, strict):
    layer, x = nn.LSTM(20, 40), torch.randn(9, 3, 20)
    with torch.no_grad():
        assert_same(eb.to(copy.deepcopy(layer), device)(eb.to(x, device)), layer(x), **SUMS)
    assert eb.stats().launches and not eb.stats().library_calls


def test_draws_in_kernels(device, strict):
    with eb.backend(device), eb.configure(kernel_random=True):
        mean, deviation = map(float, reversed(torch.std_mean(torch.randn(40_000))))
    assert abs(mean) < 0.02 and abs(deviation - 1) < 0.02 and eb.stats().launches


@pytest.mark.parametrize("source", [torch.float16, torch.float32, torch.float64])
def test_casts_out_of_range(source, device):
    """With a stride, torch takes its scalar loop."""
    sizes = torch.tensor([0.9, 200, 4e4, 2**31, 3e9, 2**62, 2**63, 1e30, torch.inf, torch.nan])
    x = torch.cat([sizes, -sizes]).to(source).repeat_interleave(2)
    kinds = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
    check_kernel(lambda x: [x[::2].to(kind) for kind in kinds], x, device=device)


def test_subnormal_numbers_whatever_the_thread_has_set(strict):
    x = torch.full((40,), 1e-38)
    expected, ours = x / 8, eb.Tensor(x)
    assert torch.set_flush_denormal(True)
    try:
        eb.synchronize(actual := ours / 8)
        assert not (x / 8).view(torch.int32).any()
    finally:
        torch.set_flush_denormal(False)
    assert_identical(actual, expected)


def test_the_reference_backend():
    def program(x):
        return (x.sin().abs() * 3).sum(1), (x.abs().double() * -3e4).exp()

    check_kernel(program, torch.randn(5, 40), device="refbackend", **SUMS)


def test_memory_goes_back_in_whole_pages():
    """The neighbours of freed buffers share their first and last pages."""
    assert int(os.environ.get("QEMU_PAGESIZE", mmap.PAGESIZE)) == mmap.PAGESIZE
    x = eb.Tensor(torch.ones(1 << 20))
    made = [x[: 1_000_000 - 777 * n] + n for n in range(40)]
    eb.synchronize()
    before = psutil.Process().memory_info().rss
    del made[::2]
    eb.empty_cache()
    assert before - psutil.Process().memory_info().rss > 60 << 20
    assert [(t.amin().item(), t.amax().item()) for t in made] == [(n, n) for n in range(2, 42, 2)]
    assert runtime.can_map(1 << 20) and not runtime.can_map(1 << 60)


def train(place):
    torch.manual_seed(0)
    model, tokens = place(Llama(64, 64, 1, 16)), place(torch.randint(64, (2, 17)))
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-2), []
    for _ in range(3):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:].flatten())
        loss.backward(), optimizer.step(), losses.append(loss.item())
    return losses


def test_training_steps(device):
    expected = train(lambda x: x)
    with eb.backend(device), eb.configure(strict=True):
        torch.testing.assert_close(train(lambda x: x), expected, rtol=1e-4, atol=0)
    assert eb.stats().launches > 60


@pytest.mark.parametrize("name", ["iree", "cuda"])
def test_training_steps_on_a_named_device(name):
    run_python(code=f"""
        from tests.ports.kernel_cases import train
        expected = train(lambda x: x)
        eb.register_torch_devices([{require_device(DEVICES[-1])!r}], name={name!r})
        with eb.configure(strict=True):
            actual = train(lambda x: x.to("{name}:0"))
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)
        assert eb.stats().launches > 60
    """)  # fmt: skip


def test_the_readmes_example_compiles_once_and_says_nothing_else(tmp_path):
    (code, *_) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    for compiles in ("[1-9]", "0"):
        done = run_python("-c", code, EAGERBACKEND_CACHE_DIR=tmp_path / "ядра", timeout=900)
        expected = rf"tensor\(600.\)\n.*fallback ops +0\n.*launches +[1-9].*compiles +{compiles}"
        assert re.match(expected, done.stdout, re.S) and not done.stderr, done

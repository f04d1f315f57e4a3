"""Models that stay on a GPU, transfers, and memory. CUDA's turn comes where there is one."""

import functools
import gc
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st

import eagerbackend as eb
from eagerbackend._core import options
from eagerbackend._core.caches import Cache
from eagerbackend._devices import registry
from eagerbackend._frontend.recording import record
from tests import resident_models
from tests.support import SETTINGS, assert_identical, assert_same, pretrained, require_device


@pytest.mark.parametrize("name", resident_models.MODELS)
def test_training_stays_on_the_device(name, gpu):
    expected = resident_models.train(resident_models.MODELS[name])
    actual = resident_models.train(resident_models.MODELS[name], gpu)
    assert actual == pytest.approx(expected, abs=1e-3)
    assert expected[-1] < expected[0]
    assert not eb.stats().fallback_ops
    assert eb.stats().bytes_to_host < 1024


@pytest.mark.long
def test_dropout_only_sends_masks_to_the_device(gpu):
    build = functools.partial(resident_models.transformer, dropout=0.1)
    expected = resident_models.train(build)
    assert resident_models.train(build, gpu) == pytest.approx(expected, abs=1e-3)
    assert list(eb.stats().fallback_ops) == ["aten.bernoulli_.float"]
    assert eb.stats().bytes_to_host < 1024


@pytest.mark.long
def test_generation_gives_native_tokens(gpu):
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = pretrained(lambda: load("distilbert/distilgpt2"))
    prompt, options = (
        torch.tensor([[464, 1893, 286, 262]]),
        {"max_new_tokens": 4, "pad_token_id": 0},
    )
    expected = model.generate(prompt, **options)
    with eb.backend(gpu):
        assert_identical(eb.to(model, gpu).generate(prompt, **options), expected)
    assert "aten.addmm.default" not in eb.stats().fallback_ops


def ids(x, size, *shape):
    """Indices with repeats, on the device of `x`."""
    with eb.backend(None):
        indices = torch.arange(math.prod(shape)).view(shape) * 5 % size
    return eb.to(indices, eb.device_of(x)) if eb.device_of(x) else indices


LAYERS = {
    "matmuls": lambda x, w: (x @ x.mT).sum() + (x[0, 0] @ x[1, 1, 0]).dot(x[0, 0, :, 0]),
    "grouped_conv": lambda x, w: F.conv2d(x, w, w[:, 0, 0, 0], (2, 1), (1, 2), (1, 2), groups=2),
    "transposed_conv": lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1),
    "conv1d": lambda x, w: F.conv1d(x[:, :2, 0], w[..., 0]),
    "max_pool": lambda x, w: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    "average_pools": lambda x, w: F.adaptive_avg_pool2d(F.avg_pool2d(x, 3, 2, 1, True, False), 3),
    "attention": lambda x, w: F.scaled_dot_product_attention(x, x.sin(), x.cos(), is_causal=True),
    "cat_and_pad": lambda x, w: F.pad(torch.cat([x, torch.stack([x[0]] * 2)], 1), (1, -2, 3, 0)),
    "edge_pads": lambda x, w: F.pad(F.pad(x, (2, 1, 0, 3), "reflect"), (1, 1, 2, 0), "replicate"),
    "roll": lambda x, w: x.roll((3, -9), (1, -1)) * x,
    "index": lambda x, w: x[:, ids(x, 4, 3, 1), :, -ids(x, 8, 5)].flip(0),
    "gather": lambda x, w: x.gather(2, ids(x, 7, 2, 3, 9, 8)).index_select(1, ids(x, 3, 5)),
    "scatter": lambda x, w: x.scatter_add(3, ids(x, 4, 2, 4, 7, 8), x * 2),
    "embedding": lambda x, w: F.embedding(ids(x, 7, 70, 70), x[0, 0], padding_idx=2).mean(0),
    "cross_entropy": lambda x, w: F.cross_entropy(x, ids(x, 4, 2, 7, 8), ignore_index=1),
    "logits": lambda x, w: F.binary_cross_entropy_with_logits(x[0], x[1].sigmoid()),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_forward_and_backward(name, gpu):
    def with_gradients(*operands):
        y = LAYERS[name](*(t.requires_grad_() for t in operands))
        return y, torch.autograd.grad(y.square().sum(), operands, allow_unused=True)

    operands = torch.randn(2, 4, 7, 8).double(), torch.randn(4, 2, 3, 3).double()
    expected = with_gradients(*(t.clone() for t in operands))
    with eb.backend(gpu), eb.configure(strict=True):
        assert_same(with_gradients(*map(eb.Tensor, operands)), expected)


@pytest.mark.parametrize("count", [0, 1, 1001, 20_000_003])
def test_transfers_of_any_length(count, gpu):
    x = torch.randint(256, (count,), dtype=torch.uint8)
    ours = eb.Tensor(x, gpu)
    assert_identical([ours, ours[1:] + 1], [x, x[1:] + 1])


def test_a_read_fetches_only_its_view(gpu):
    x = eb.Tensor(torch.arange(100_000.0), gpu) + 1
    assert x[70_000:70_002].tolist() == [70_001, 70_002]
    assert eb.stats().bytes_to_host == 8


def test_a_type_that_the_device_lacks_falls_back(gpu, monkeypatch):
    device = registry.resolve(gpu)
    monkeypatch.setattr(device, "target", device.target._replace(features=("i64", "i8")))
    monkeypatch.setattr(record, "_signatures", Cache(100))
    monkeypatch.setattr(options.current, "fast_path", False)
    x = torch.rand(5, dtype=torch.float64)
    assert_same(eb.Tensor(x, gpu).exp(), x.exp())
    assert eb.stats().fallback_reasons == {"aten.exp.default": f"{gpu}:0 has no 64-bit floats"}


def test_a_software_renderer_is_not_a_gpu():
    require_device("vulkan")
    if any(device.is_hardware for device in eb.devices()):
        assert registry.resolve("gpu").is_hardware
        return
    with pytest.raises(eb.DeviceError, match=r"libcuda.*software renderer"):
        eb.set_backend("gpu")


def test_allocated_follows_a_tensor(device):
    gc.collect()
    eb.empty_cache()
    # On a GPU, what other tensors leave free of their chunks stays.
    before, cached = eb.memory_info(device).allocated, eb.memory_info(device).cached
    x = eb.Tensor(torch.ones(1 << 20), device)
    y, unread = x + 1, x * 2
    eb.synchronize(y)
    assert eb.memory_info(device).allocated == before + (8 << 20)
    del x, y, unread
    after = eb.memory_info(device)
    assert (after.allocated, after.cached >= 8 << 20, after.peak >= before + (8 << 20)) == (
        before,
        True,
        True,
    )
    eb.empty_cache()
    eb.reset_peak_memory()
    assert (eb.memory_info(device).cached, eb.memory_info(device).peak) == (cached, before)
    assert cached == 0 or registry.resolve(device).target.is_gpu


def test_changing_sizes_stop_asking_the_driver_for_memory(gpu):
    def held_after_every_size():
        for mebibytes in range(4, 60, 6):
            eb.Tensor(torch.empty(mebibytes << 18), gpu)
        info = eb.memory_info(gpu)
        return info.allocated + info.cached

    eb.empty_cache()
    assert held_after_every_size() == held_after_every_size()


@SETTINGS
@given(st.lists(st.tuples(st.integers(0, 26), st.floats(1, 2), st.none() | st.integers(0, 99))))
def test_buffers_lie_apart_and_all_chunks_are_given_back(steps):
    device, held = registry.resolve(require_device("vulkan")), []
    eb.empty_cache()
    before = device.usage()
    for power, factor, freed in steps[:12]:
        held.append((device.allocate(nbytes := int(factor * 2**power)), nbytes))
        spans = sorted((buffer.address, buffer.address + size) for buffer, size in held)
        assert all(start % 256 == 0 for start, _ in spans)
        assert all(a[1] <= b[0] for a, b in itertools.pairwise(spans))
        if freed is not None:
            del held[freed % len(held)]
    held.clear(), eb.empty_cache()
    assert device.usage()[::2] == before[::2]


def test_memory_is_flat_over_a_thousand_steps(device):
    weight = eb.Tensor(torch.randn(64, 64), device)
    footprints = []
    for step in range(1000):
        rows = weight[: 32 + step % 32]
        eb.synchronize(rows.sub_(rows.tanh(), alpha=1e-3), rows.exp())
        if step % 100 == 99:
            info = eb.memory_info(device)
            footprints.append(info.allocated + info.cached)
    assert footprints[-1] <= footprints[2] + (64 << 10)


def test_native_cuda_tensors_do_not_pass_through_the_host():
    if not torch.cuda.is_available():
        pytest.skip("torch has no CUDA device")
    native = torch.randn(1 << 22, device="cuda").cumsum(0)
    torch.testing.assert_close((eb.to(native, require_device("cuda")) * 2).cuda(), native * 2)
    assert (eb.stats().bytes_to_host, eb.stats().bytes_to_device) == (0, 0)

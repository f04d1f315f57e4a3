"""Code that says "cuda", with a GPU as ``cuda:0``. `test_cuda_name` runs it in a new process."""

import io
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import eagerbackend as eb
from tests.api.cuda_scripts import SCRIPTS
from tests.support import assert_identical, assert_same, require_torchscript, run_python


@pytest.fixture(autouse=True)
def two_cards():
    assert (torch.ones(1, requires_grad=True) * 2).backward() is None  # torch reads its hooks
    eb.register_torch_devices(["vulkan:0", "cpu:1"], name="cuda")
    eb.reset_stats()
    yield
    torch.set_default_device(None)
    assert not eb.stats().fallback_reasons


@pytest.mark.filterwarnings("ignore:\\s+There is an imbalance between your GPUs")
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_agrees_with_the_cpu(script):
    actual = script("cuda")
    assert eb.stats().launches
    torch.manual_seed(0)
    assert_same(actual, script("cpu"), rtol=1e-3, atol=1e-3)


def test_the_usual_first_lines():
    assert torch.cuda.is_available() and torch.cuda.device_count() == 2
    x = torch.ones(3).cuda()
    assert x.is_cuda and x.device == torch.device("cuda:0") and "cuda:0" in repr(x * 2)
    assert str(eb.device_of(x)) == "vulkan:0" and eb.device_of(eb.to(x, "cuda:0")) is eb.device_of(
        x
    )
    assert type(x.cpu()) is torch.Tensor and x.cpu().numpy().tolist() == [1, 1, 1]
    with torch.cuda.device(1):
        assert {t.get_device() for t in (x.cuda(), torch.ones(1).cuda(), x.to(1))} == {1}
    torch.set_default_device("cuda:1")
    assert nn.Linear(2, 2).weight.device == torch.device("cuda:1")


def test_one_name_for_a_process():
    with pytest.raises(eb.DeviceError, match="already has 'cuda'"):
        eb.register_torch_devices(["vulkan:0", "cpu:1"])


def test_autocast_and_seeds():
    def draw():
        torch.cuda.manual_seed_all(3)
        generator = torch.Generator("cuda").manual_seed(5)
        return torch.randn(4, device="cuda"), torch.rand(4, device="cuda", generator=generator)

    assert_identical(draw(), draw())
    with torch.autocast("cuda"):
        y = nn.Linear(8, 8).cuda()(torch.ones(2, 8, device="cuda"))
        assert (y.dtype, y.softmax(1).dtype) == (torch.float16, torch.float32)


def test_legacy_tensor_types():
    x = torch.cuda.FloatTensor([1, 2])
    assert x.is_cuda and x.tolist() == [1, 2] and x.type() == "torch.cuda.FloatTensor"
    assert isinstance(x, torch.cuda.FloatTensor) and not isinstance(x, torch.cuda.HalfTensor)
    assert not isinstance(x.cpu(), torch.cuda.FloatTensor) and not isinstance(x, torch.FloatTensor)
    made = torch.cuda.LongTensor(2, 3, device=1).fill_(4)
    assert (made.device.index, made.dtype, made.sum().item()) == (1, torch.int64, 24)
    for kind in (torch.cuda.HalfTensor, "torch.cuda.HalfTensor"):
        assert torch.ones(1).type(kind).type() == "torch.cuda.HalfTensor"
    with warnings.catch_warnings(action="ignore"):
        torch.set_default_tensor_type("torch.cuda.DoubleTensor")
        kinds = torch.ones(1).type(), nn.Linear(2, 2).bias.type()
        torch.set_default_tensor_type(torch.FloatTensor)
    assert set(kinds) == {"torch.cuda.DoubleTensor"} and torch.ones(1).type() == "torch.FloatTensor"


def test_a_checkpoint_returns_to_its_devices_and_opens_without_them(tmp_path):
    x, path = torch.arange(6.0, device="cuda:1"), tmp_path / "state.pt"
    parts = {
        "none": torch.ones(0),
        "x": x,
        "host": torch.ones(2),
        "view": x[2:],
        "y": x.cuda(0) + 1,
    }
    torch.save(parts, path)
    for options in ({}, {"mmap": True}, {"weights_only": False}):
        loaded = torch.load(path, **options)
        assert [t.device for t in loaded.values()] == [t.device for t in parts.values()]
        assert_identical(loaded, parts)
        assert loaded["view"].zero_().sum() == 0 and loaded["x"].sum() == 1
    swapped = torch.load(path, map_location={"cuda:1": "cuda:0", "cuda:0": "cpu"})
    assert (swapped["x"].get_device(), swapped["y"].is_cpu) == (0, True)
    plain = run_python("-c", f"import torch; print(torch.load({str(path)!r})['view'])")
    assert plain.stdout == "tensor([2., 3., 4., 5.])\n"


class TwoCards(nn.Module):
    def forward(self, x):
        there = (x.to("cuda:1") * 2 + 1).relu() + torch.ones(3, device="cuda:1")
        return there, there.to("cuda:0").sum() + torch.zeros(1, device="cuda")


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_torchscript_with_devices_inside():
    require_torchscript()
    torch.jit.save(torch.jit.script(TwoCards()), file := io.BytesIO())
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    for _ in range(4):  # torch's own fuser would start on the third call
        there, total = loaded(torch.tensor([-1.0, 0.0, 1.0]).cuda())
        assert (there.get_device(), there.tolist(), total.get_device()) == (1, [1, 2, 4], 0)
    net, x = nn.Linear(3, 2), torch.ones(3)
    torch.jit.save(torch.jit.script(net), file := io.BytesIO())
    y = torch.jit.load(io.BytesIO(file.getvalue()), map_location="cuda:1")(x.cuda(1))
    assert y.get_device() == 1
    assert_same(y, net(x))


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH"])
def test_attention_under_a_choice_of_nvidias_kernels(backend):
    x = torch.rand(1, 2, 4, 8, requires_grad=True)
    there = x.cuda(1)
    with sdpa_kernel(getattr(SDPBackend, backend)):
        y = F.scaled_dot_product_attention(there, there, there)
        assert F.scaled_dot_product_attention(there, there, there, dropout_p=0.5).is_cuda
    assert ("Flash" in y.grad_fn.name()) == (backend != "MATH")
    assert_same(y, F.scaled_dot_product_attention(x, x, x))


def test_ops_that_a_cuda_build_of_torch_has_kernels_for():
    def slope(x):
        y = F.mish(F.silu(F.rms_norm(x.requires_grad_(), [4])))
        return torch.autograd.grad(y.sum(), x)

    x = torch.rand(2, 4)
    assert_same(slope(x.cuda(1)), slope(x))


def test_what_needs_nvidias_software_says_so():
    for call in (torch.cuda.CUDAGraph, torch.cuda.utilization, torch.cuda.memory._snapshot):
        with pytest.raises(eb.DeviceError, match="does not work on eagerbackend's devices: "):
            call()
    x = torch.ones(2, device="cuda")
    assert not hasattr(x, "__cuda_array_interface__")
    with pytest.raises(BufferError, match="cpu"):
        torch.from_dlpack(x)
    with warnings.catch_warnings(action="error"), torch.cuda.nvtx.range("step"):
        nn.GRU(2, 2).cuda().flatten_parameters()
    assert torch.cuda.make_graphed_callables(torch.sin, (x,)) is torch.sin

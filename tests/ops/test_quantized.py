"""Torch's packed weights, `torch.ao`'s dynamic layers, and models that torchao has quantized."""

import copy
import gc
import weakref

import pytest
import torch
from torch.ao import quantization as ao

import eagerbackend as eb
from eagerbackend._interop import dynamic_layers
from tests.support import assert_identical, assert_same, check_error, check_kernel, run_python

pytestmark = [
    pytest.mark.filterwarnings("ignore:torch.ao.quantization is deprecated"),
    pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor"),
]
needs_fbgemm = pytest.mark.skipif(
    torch.backends.quantized.engine not in ("x86", "fbgemm"), reason="another engine is torch's"
)


def whole(*shape, dtype=torch.float32):
    return torch.randint(-2, 3, shape).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_packed_bytes(dtype, device):
    weight, scales = (
        torch.randint(-128, 128, (70, 96), dtype=torch.int8),
        whole(70, dtype=dtype) / 4,
    )
    for rows in 1, 21:
        x = whole(rows, 96, dtype=dtype)
        check_kernel(torch._weight_int8pack_mm, x, weight, scales, device=device)
    assert not eb.stats().library_calls
    check_error(torch._weight_int8pack_mm, x, weight, scales[1:], device=device)


def check_nibbles(rows, columns, dtype, device):
    levels = torch.randint(0, 16, (columns, 128), dtype=torch.int32)
    operands = (
        torch._convert_weight_to_int4pack_for_cpu(levels, 2),
        whole(4, columns, 2, dtype=dtype),
    )

    def product(x, packed, affine):
        return torch._weight_int4pack_mm_for_cpu(x, packed, 32, affine)

    check_kernel(product, whole(rows, 128, dtype=dtype), *operands, device=device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_packed_nibbles(dtype, device):
    """Columns that do not fill a block lie in another order. A CPU leaves those to torch."""
    check_nibbles(100, 128, dtype, device)
    if device != "cpu":
        check_nibbles(1, 144, dtype, device)
    assert eb.stats().launches and not eb.stats().library_calls


def test_packed_nibbles_in_the_order_for_avx2():
    code = """
        from tests.ops.test_quantized import check_nibbles
        check_nibbles(100, 96, torch.float32, "cpu")
        assert eb.stats().launches == 1
    """
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("the other tests have that order, or torch lacks it")
    run_python(code=code, ATEN_CPU_CAPABILITY="avx2")


def dynamic(config=ao.default_dynamic_qconfig, depth=96, bias=True):
    net = torch.nn.Sequential(torch.nn.Linear(depth, 50, bias))
    return ao.quantize_dynamic(net, {torch.nn.Linear: config})


def check_layer(net, x, device="cpu"):
    eb.reset_stats()
    check_kernel(net, x, device=device)
    assert not eb.stats().library_calls


ASYMMETRIC = ao.QConfig(
    ao.default_dynamic_qconfig.activation, ao.MinMaxObserver.with_args(dtype=torch.qint8)
)
CONFIGS = {
    "by tensor": ao.default_dynamic_qconfig,
    "by channel": ao.per_channel_dynamic_qconfig,
    "float16": ao.float16_dynamic_qconfig,
}


@needs_fbgemm
@pytest.mark.parametrize("config", CONFIGS)
def test_dynamic_layers(config, device):
    net = dynamic(CONFIGS[config])
    for x in torch.randn(1, 1, 96), torch.randn(20, 3, 96).transpose(0, 1):
        check_layer(net, x, device)


@needs_fbgemm
@pytest.mark.parametrize("depth", [10, 96])
def test_a_dynamic_layer_picks_the_levels_that_torch_does(depth):
    net, x = dynamic(ASYMMETRIC, depth, bias=False), torch.randn(4, depth)
    weight = torch.quantize_per_tensor(torch.rand(50, depth), 0.01, -20, torch.qint8)
    net[0].set_weight_bias(weight, None)
    for signed in x, x.abs(), -x.abs(), x.round():
        for size in 0, 1e-40, 1e-4, 1, 1e20:
            assert_identical(check_kernel(net, signed * size), net(signed * size))


@needs_fbgemm
def test_a_dynamic_layer_follows_its_weight_and_bias():
    net, x = dynamic(), torch.randn(2, 96)
    check_layer(net, x)
    net.load_state_dict(dynamic().state_dict())
    check_layer(net, x)
    net[0].bias().detach().add_(1)
    check_layer(net, x)
    check_layer(copy.deepcopy(net), x)
    check_error(net, x[:, 1:], device="cpu")

    unpacked = weakref.ref(dynamic_layers._unpacked[net[0]])
    del net
    gc.collect()
    assert unpacked() is None


@needs_fbgemm
def test_a_dynamic_layer_that_is_fused_with_relu():
    fused = torch.ao.nn.intrinsic.LinearReLU(torch.nn.Linear(96, 50), torch.nn.ReLU())
    net = ao.quantize_dynamic(torch.nn.Sequential(fused), {type(fused)})
    assert type(net[0]) is torch.ao.nn.intrinsic.quantized.dynamic.LinearReLU
    check_layer(net, torch.randn(2, 96))


@needs_fbgemm
def test_a_dynamic_layer_needs_no_no_grad():
    net, x = dynamic(), torch.randn(2, 96)
    assert check_kernel(lambda x: net(x.requires_grad_()), x).requires_grad


@needs_fbgemm
def test_a_dynamic_layer_of_another_engine_falls_back(monkeypatch):
    monkeypatch.setattr(torch.backends.quantized, "engine", "qnnpack")
    net, x = dynamic(), torch.randn(2, 96)
    eb.reset_stats()
    assert_identical(net(eb.Tensor(x)), net(x))
    assert eb.stats().fallback_ops == {"quantized.linear_dynamic.default": 1}


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_dynamic_layer_can_still_be_scripted():
    net, x = dynamic(), torch.randn(2, 96)
    assert_same(net(eb.Tensor(x)), torch.jit.script(net)(x))


TORCHAO = {
    "weights": lambda q: q.Int8WeightOnlyConfig(),
    "groups": lambda q: q.Int8WeightOnlyConfig(granularity=q.PerGroup(32)),
    "four bits": lambda q: q.IntxWeightOnlyConfig(torch.int4, q.PerGroup(32)),
    "activations": lambda q: q.Int8DynamicActivationInt8WeightConfig(),
}


@pytest.mark.every_case
@pytest.mark.parametrize(
    "config, launches", [("weights", 1), ("groups", 2), ("four bits", 2), ("activations", 3)]
)
def test_torchao(config, launches):
    """A group's zero point is converted ahead, and torchao itself may sum the weight's rows."""
    from torchao import quantization

    net, x = torch.nn.Sequential(torch.nn.Linear(128, 48), torch.nn.ReLU()), torch.randn(2, 3, 128)
    quantization.quantize_(net, TORCHAO[config](quantization))
    with torch.no_grad():
        expected = net(x)
        eb.to(net, "cpu")
        eb.synchronize()
        eb.reset_stats()
        with eb.backend("cpu"), eb.configure(strict=True):
            assert_same(net(eb.Tensor(x)), expected)
    assert 0 < eb.stats().launches <= launches and not eb.stats().library_calls

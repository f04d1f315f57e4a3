"""The public functions, and their answers to bad input."""

import inspect
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import eagerbackend as eb
from tests.support import assert_same, run_python


def test_import_loads_no_compiler_and_changes_nothing():
    run_python(
        "-c",
        """if True:
        import sys, torch
        before = dict(vars(torch.Tensor))
        import eagerbackend, eagerbackend.compat
        assert dict(vars(torch.Tensor)) == before
        assert not [m for m in sys.modules if m.startswith(("iree", "torch_mlir", "torch._dynamo"))]
        eagerbackend.set_backend("cpu")
        assert (torch.ones(2) + 1).tolist() == [2, 2]
        assert not [m for m in sys.modules if m.startswith(("iree.compiler", "torch_mlir"))]
        assert "torch._dynamo" not in sys.modules
        """,
    )


def test_listing_devices_starts_none():
    run_python(code="assert not [d for d in eb.devices() if getattr(d, '_process', None)]")


def test_the_first_example():
    eb.set_backend("cpu")
    y = (torch.ones(10, 10) + 1) * 3
    assert type(y) is eb.Tensor
    assert y.device == torch.device("cpu")
    np.testing.assert_array_equal(y.elem.to_host(), np.full((10, 10), 6, np.float32))
    assert (y.elem.shape, y.elem.dtype, str(y.elem.device)) == ((10, 10), torch.float32, "cpu:0")
    assert "6." in repr(y.elem)
    assert eb.stats().launches == 1
    eb.set_backend(None)
    assert type(torch.ones(1)) is torch.Tensor
    assert (y + 1)[0, 0].item() == 7


def test_backend_nests_and_decorates():
    @eb.backend("cpu:2")
    def inside():
        return eb.device_of(torch.zeros(1))

    with eb.backend(" CPU:1 "):
        assert str(inside()) == "cpu:2"
        with eb.backend(None):
            assert eb.get_backend() is None
        with pytest.raises(KeyError), eb.backend("cpu:3"):
            raise KeyError
        assert str(eb.get_backend()) == "cpu:1"
    assert eb.get_backend() is None


def test_the_backend_belongs_to_its_thread():
    seen = []
    eb.set_backend("cpu")
    thread = threading.Thread(target=lambda: seen.extend([eb.get_backend(), type(torch.ones(1))]))
    thread.start()
    thread.join()
    assert seen == [None, torch.Tensor]


def test_beside_another_dispatch_mode():
    class Counting(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.calls += 1
            return func(*args, **(kwargs or {}))

    with Counting(), pytest.raises(RuntimeError, match="Counting"):
        eb.set_backend("cpu")
    with eb.backend("cpu"), Counting() as counting:
        y = torch.ones(3) + 1
    assert (counting.calls, type(y), y.tolist()) == (2, eb.Tensor, [2, 2, 2])


@pytest.mark.parametrize(
    "name", ["tpu", "cpu:", "cpu:-1", "", "cpu:1:2", 3, "vulkan:99", "cuda:99"]
)
def test_unknown_devices_list_the_choices(name):
    eb.set_backend("cpu")
    with pytest.raises(eb.DeviceError, match="cpu:0"):
        eb.set_backend(name)
    assert str(eb.get_backend()) == "cpu:0"


def test_results_live_where_their_inputs_do():
    a, b = eb.Tensor(torch.ones(3), "cpu:1"), eb.Tensor(torch.ones(3), "cpu:2")
    with eb.backend("cpu"):
        assert str(eb.device_of(a + 1)) == str(eb.device_of(a.cumsum(0))) == "cpu:1"
    assert str(eb.device_of(a.sum() * b + torch.ones(3))) == "cpu:2"
    for mixed in (torch.add, torch.dot):
        with pytest.raises(eb.DeviceError, match=r"cpu:1.*cpu:2"):
            mixed(a, b)
    assert b.copy_(a * 5).tolist() == [5, 5, 5]
    assert eb.device_of(torch.ones(1)) is None


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x + x[:, :2],
        lambda x: x[0].add_(x),
        lambda x: x.long().add_(0.5),
        lambda x: x & x,
        lambda x: x.bool() - x.bool(),
        lambda x: x.sum(4),
        lambda x: x.char().fill_(300),
        lambda x: x.half().masked_fill(x > 0, 1e9),
        lambda x: x.int().add(x.int(), alpha=0.5),
        lambda x: x.long() ** -3,
        lambda x: x.long() // 0,
        lambda x: x.byte() % 256,
        lambda x: x.long() % (x * 0).long(),
        lambda x: x[:1].expand(4, 3).add_(1),
        lambda x: x.view(-1)[1:].add_(x.view(-1)[:-1]),
        lambda x: x[:3].copy_(x[:3].t()),
        lambda x: torch.add(x, x, out=x.long()),
        lambda x: x @ x,
        lambda x: x.item(),
    ],
)
@pytest.mark.parametrize("strictly", [False, True])
def test_what_torch_refuses_is_refused_at_the_call(call, strictly, device):
    native = torch.arange(1.0, 13).view(4, 3)
    with pytest.raises(Exception) as refusal:
        call(native.clone())
    x = eb.Tensor(native, device) * 1
    with eb.configure(strict=strictly), pytest.raises(refusal.type) as ours:
        call(x)
    assert ours.type is refusal.type
    assert_same(x, native)


def test_a_bad_scalar_is_refused_after_a_good_one():
    x = eb.Tensor(torch.ones(3, dtype=torch.int8))
    assert x.fill_(100).tolist() == [100] * 3
    with pytest.raises(RuntimeError, match="overflow"):
        x.fill_(200)


def test_strict_names_the_op_and_the_reason(strict):
    x = eb.Tensor(torch.tensor([3.0, 1.0, 2.0]))
    with pytest.raises(eb.UnsupportedOpError, match=r"aten\.igamma_.*no rule"):
        x.igamma_(x)
    with pytest.raises(eb.UnsupportedOpError, match=r"aten\.sin.*complex"):
        (x * 1j).sin()
    assert x.tolist() == [3, 1, 2]


def test_fallbacks_are_counted_with_a_reason(device):
    x = eb.Tensor(torch.tensor([3.0, 1.0, 2.0]), device)
    y = (x + 1).igamma(x).view(3, 1)
    stats = eb.stats()
    assert stats.fallback_ops == {"aten.igamma.default": 1}
    assert "no rule" in stats.fallback_reasons["aten.igamma.default"]
    assert "aten.igamma.default" in str(stats)
    assert eb.device_of(y) is eb.device_of(x)
    eb.reset_stats()
    assert (eb.stats().fallback_ops, stats.compiled_ops) == ({}, 1)


@pytest.mark.quick
def test_options_are_checked_before_any_is_set():
    with pytest.raises(TypeError, match="fuse, strict"):
        eb.configure(strict=True, fuze=False)
    with pytest.raises(ValueError, match="auto, wait, background"):
        eb.configure(strict=True, compile="later")
    assert eb.Tensor(torch.ones(1)).igamma(torch.zeros(1)).item() == 0


def test_options_come_from_the_environment():
    code = "eb.Tensor(torch.ones(1)) + 1; print(eb.stats().launches)"
    assert run_python(code=code, EAGERBACKEND_FUSE="OFF").stdout == "1\n"
    refused = run_python(code=code, check=False, EAGERBACKEND_FUSE="maybe")
    assert "EAGERBACKEND_FUSE='maybe'" in refused.stderr


def test_tensor_is_a_copy_and_moves_are_differentiable(device):
    source = torch.arange(6.0).view(2, 3).t().requires_grad_()
    copy, moved = eb.Tensor(source, device), eb.to(source, device)
    assert copy.is_leaf and copy.requires_grad and copy.stride() == source.stride()
    assert eb.to(moved, device) is moved and eb.to_torch(source) is source
    back = eb.to_torch(eb.to(moved * 2, "cpu:1") * 3)
    back.sum().backward()
    assert type(back) is type(source.grad) is torch.Tensor
    assert_same(source.grad, torch.full((3, 2), 6.0))
    source.data.zero_()
    assert copy.sum().item() == 15


def test_a_module_moves_in_place(device):
    net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    net[2].weight, net[2].bias.data = net[0].weight, net[0].bias.data
    parameters, x, hooked = list(net.parameters()), torch.randn(5, 3), []
    net[0].weight.register_hook(hooked.append)
    expected = net(x)  # a live graph refers to the parameters
    assert eb.to(net, device) is net
    assert all(a is b for a, b in zip(parameters, net.parameters(), strict=True))
    assert all(eb.device_of(t).type == device for t in net.state_dict().values())
    assert_same(net(x), expected)
    net(x).square().sum().backward()
    assert len(hooked) == 1
    net[0].bias.data.fill_(4)
    eb.to_torch(net)
    assert {type(p) for p in parameters} == {nn.Parameter}
    assert (type(net[0].weight.grad), net[2].bias.tolist()) == (torch.Tensor, [4, 4, 4])


@pytest.mark.parametrize("bad", [[1.0], torch.eye(2).to_sparse(), torch.ones(1, device="meta")])
def test_only_dense_tensors_move(bad):
    with pytest.raises(TypeError):
        eb.to(bad, "cpu")


def test_explain_shows_the_graph_and_its_ir():
    y = (eb.Tensor(torch.ones(4)) * 2).tanh()
    text = eb.explain(y)
    for expected in ("aten.tanh.default", "torch.aten.mul.Tensor", "linalg.generic", "math.tanh"):
        assert expected in text
    assert eb.stats().launches == 0
    eb.synchronize(y)
    assert "computed" in eb.explain(y)


def test_kernels_are_named_in_a_profile(device):
    x = eb.Tensor(torch.ones(5), device)
    for _ in range(3):
        with torch.profiler.profile() as profile:
            eb.synchronize((x + 1).tanh())
        assert "iree::add_tanh" in [event.name for event in profile.events()]


@pytest.mark.quick
def test_public_signatures():
    functions = {name: getattr(eb, name) for name in eb.__all__ if "Error" not in name}
    parallel = functions.pop("parallel")
    functions |= {name: getattr(parallel, name) for name in parallel.__all__}
    assert {n: " ".join(inspect.signature(f).parameters) for n, f in functions.items()} == {
        "Tensor": "t device state",
        "backend": "device",
        "configure": "options",
        "device_of": "t",
        "devices": "",
        "empty_cache": "",
        "explain": "t",
        "get_backend": "",
        "memory_info": "device",
        "report": "",
        "reset_peak_memory": "",
        "reset_stats": "",
        "set_backend": "device process_wide",
        "stats": "",
        "synchronize": "tensors",
        "to": "x device",
        "to_torch": "x",
        "register_torch_devices": "devices name",
        "DataParallel": "module devices",
        "DeviceTransfer": "target_device device_ordinal non_blocking",
        "ModelParallel": "net devices splits",
        "OnDevice": "module target_device device_ordinal non_blocking",
        "get_device": "kind",
        "move_to_device": "model device num_gpus",
    }

"""Run by `test_torch_devices` in a new process, since registering changes torch for good."""

import copy
import io
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import eagerbackend as eb
from tests.support import DEVICES, assert_same, require_device

NAMES = ["cpu:0", "cpu:1", "cpu:2", *(f"{name}:0" for name in DEVICES if name != "cpu")]


@pytest.fixture(params=range(1, len(NAMES), 2))
def place(request):
    require_device(NAMES[request.param].partition(":")[0])
    eb.register_torch_devices(NAMES[: max(request.param + 1, registered())])
    return torch.device("iree", request.param)


def registered():
    return torch.iree.device_count() if hasattr(torch, "iree") else 3


def assert_on(place, *tensors):
    assert {(t.device, str(eb.device_of(t))) for t in tensors} == {(place, NAMES[place.index])}


@pytest.mark.parametrize("mode", [None, "cpu:2"])
def test_factories_and_moves(place, mode):
    def make(**where):
        torch.manual_seed(0)
        x = torch.arange(6.0, **where)
        return [
            x, torch.zeros(2, **where), torch.tensor([[1, 2]], **where), torch.randn(3, **where),
            torch.eye(2, **where), torch.full((), 3, **where), torch.ones_like(x), x.new_zeros(2),
            torch.linspace(0, 1, 4, **where), torch.zeros_like(torch.ones(2), **where),
            torch.ones(2, 3).t().to(**where), torch.ones(2).to(dtype=torch.int8, **where),
            x[[0, 2]], x[x > 2], x[torch.tensor([1])], x.view(2, 3).t()[1:] * 2,
        ]  # fmt: skip

    with eb.backend(mode):
        made = make(device=place)
    assert_on(place, *made)
    assert_same(made, make(device="cpu"))


def test_moves_between_devices(place):
    x = torch.arange(3.0, requires_grad=True)
    there = x.to(place)
    assert there.to(place) is there and isinstance(there, eb.Tensor)
    elsewhere = there.to("iree:0") * 2
    assert_on(torch.device("iree:0"), elsewhere)
    back = elsewhere.cpu()
    assert type(back) is torch.Tensor and back.is_cpu and type(eb.to_torch(there)) is torch.Tensor
    (back.sum() + eb.to_torch(eb.to(there, "cpu:2").sum())).backward()
    assert x.grad.tolist() == [3, 3, 3]
    assert repr(there.detach()) == f"tensor([0., 1., 2.], device='{place}')"
    assert there.elem.to_host().tolist() == there.detach().numpy().tolist() == [0, 1, 2]
    with pytest.raises(eb.DeviceError, match="cpu:0"):
        there + elsewhere
    with pytest.raises(eb.DeviceError, match="iree:9 is not registered"):
        x.to("iree:9")


def test_ops_fuse_and_views_alias(place):
    x = torch.ones(2, 3).to(place)
    eb.reset_stats()
    y = (x + 1) * 3
    assert "2 pending ops" in eb.explain(y)
    eb.synchronize(y)
    assert (eb.stats().launches, eb.stats().bytes_to_host) == (1, 0)
    row = y[1]
    y.t_().mul_(2)
    assert y.shape == (3, 2) and row.tolist() == [12] * 3 and torch._C._is_alias_of(row, y)
    assert torch.add(x, x, out=torch.empty(0, device=place)).tolist() == [[2] * 3] * 2
    with torch.inference_mode():
        assert F.linear(x, x.t().t()).reshape(-1).to("cpu", torch.int64).tolist() == [3] * 4


def tied_model():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(5, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 5, bias=False)
    )
    model[3].weight = model[0].weight
    return model


def train(place):
    model = tied_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    model.to(place)
    tokens = torch.tensor([0, 1, 4, 2], device=place)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(checkpoint(model, tokens, use_reentrant=False), tokens.flip(0)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return model


def test_training_keeps_ties_on_any_thread(place):
    trained = []
    thread = threading.Thread(target=lambda: trained.append(train(place)))
    thread.start()
    thread.join()
    (model,) = trained
    assert_on(place, *model.state_dict().values(), model[0].weight.grad)
    assert_same(model.state_dict(), train("cpu").state_dict())
    for where in ("iree:0", "cpu"):
        twin = copy.deepcopy(model).to(where).double()
        assert twin[3].weight is twin[0].weight and twin[0].weight.device == torch.device(where)
        assert_same(twin[0].weight, model[0].weight.double())


def test_a_foreach_write_is_seen_by_autograd(place):
    x = torch.ones(2, device=place, requires_grad=True)
    y = x * x
    with torch.no_grad():
        torch._foreach_add_([x], 1)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_saving_and_scripting(place):
    model, file, scripted = tied_model().eval().to(place), io.BytesIO(), io.BytesIO()
    torch.save(model.state_dict(), file)
    assert b"eagerbackend" not in file.getvalue() and b"iree" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location=place)
    assert_on(place, *loaded.values())
    assert_same(loaded, tied_model().state_dict())
    torch.jit.save(torch.jit.script(model), scripted)
    tokens = torch.tensor([1, 3])
    out = torch.jit.load(io.BytesIO(scripted.getvalue()))(tokens.to(place))
    assert_on(place, out)
    assert_same(out, tied_model().eval()(tokens))


def test_autocast_and_pinned_loaders_still_work(place):
    data = torch.utils.data.DataLoader(torch.arange(4.0), batch_size=2, pin_memory=True)
    with torch.autocast("iree"):
        assert [batch.to(place, non_blocking=True).sum().item() for batch in data] == [1, 5]


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_autocast_has_products_in_halves_and_losses_in_float32(place, half):
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.Linear(6, 8), nn.LayerNorm(8))
    x, target = torch.randn(5, 2, 8), torch.randn(5, 4, 8)
    expected = F.mse_loss(model(x), target)
    slopes = torch.autograd.grad(expected, model.parameters())
    model, x, target = model.to(place), x.to(place), target.to(place)
    with torch.autocast("iree", half):
        hidden, y = model[:2](x), model(x)
        loss, mixed = F.mse_loss(y, target), hidden @ y.mT
        kinds = (
            hidden,
            mixed,
            mixed.softmax(1),
            loss,
            y.addcmul(hidden, hidden),
            x.double() @ x.double().mT,
        )
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32
    assert [t.dtype for t in kinds] == [half, half, *[torch.float32] * 3, torch.float64]
    assert (x @ x.mT).dtype == torch.float32
    loss.backward()
    actual = [loss.cpu(), *(p.grad.cpu() for p in model.parameters())]
    assert_same(actual, [expected, *slopes], rtol=0.05, atol=0.02)


def test_registering_again(place):
    with pytest.raises(eb.DeviceError, match="already registered"):
        eb.register_torch_devices(["cpu:5"])
    with pytest.raises(ValueError, match="twice"):
        eb.register_torch_devices(["cpu", "cpu:0"])
    assert eb.parallel.get_device(place) is eb.parallel.get_device(NAMES[place.index])


def test_accelerator_memory_calls(place):
    accelerator = torch.accelerator
    accelerator.reset_peak_memory_stats(place)
    before = accelerator.memory_allocated(place)
    x = torch.ones(1 << 20, device=place) + 1
    eb.reset_stats()
    accelerator.synchronize(place)
    assert eb.stats().launches > 0
    assert accelerator.memory_reserved(place) >= accelerator.memory_allocated(place)
    assert torch.iree.memory_allocated(device=place) >= before + x.nbytes
    del x
    accelerator.empty_cache()
    assert accelerator.memory_allocated(place) <= before < accelerator.max_memory_allocated(place)
    free, total = accelerator.get_memory_info(place)
    assert 0 < free <= total
    with pytest.raises(eb.DeviceError, match="iree:99"):
        accelerator.synchronize(99)


def test_the_current_device_and_its_stream(place):
    accelerator = torch.accelerator
    with accelerator.device_index(place.index):
        assert accelerator.current_device_index() == torch.iree.current_device() == place.index
        made = torch.ones(2, device="iree"), torch.tensor([1], device="iree")
        moved = torch.ones(2).to(accelerator.current_accelerator()), nn.Linear(2, 2).to("iree").bias
        assert_on(place, *made, *moved)
        stream = accelerator.current_stream()
    assert stream.device == place and torch.ones(1).to("iree").device.index == 0
    start, end = (torch.Event(enable_timing=True) for _ in range(2))
    start.record()
    with torch.Stream():
        y = made[0] * 2
    y.record_stream(stream)
    stream.synchronize()
    assert eb.explain(y).startswith("Nothing is pending")
    end.record()
    assert start.elapsed_time(end) > 0


def test_generators(place):
    generator, native = torch.Generator(place).manual_seed(1), torch.Generator().manual_seed(1)
    assert generator.device == place and torch.Generator(device="iree").device.type == "iree"
    assert all(isinstance(g, torch.Generator) for g in (generator, native, torch.default_generator))
    twins = copy.deepcopy(generator), generator.clone_state(), generator
    expected = torch.rand(3, generator=native), torch.randperm(5, generator=native)
    for twin in twins:
        assert twin.device == place
        options = {"device": place, "generator": twin}
        assert_same((torch.rand(3, **options), torch.randperm(5, **options)), expected)


def test_tracers(place):
    net, x = nn.Linear(4, 2).to(place), torch.ones(3, 4, device=place)
    graphs = [
        make_fx(net)(x),
        torch.export.export(net, (x,)).module(),
        torch.compile(net, backend="aot_eager", fullgraph=True),
        torch.jit.trace(net, x),
    ]
    for graph in graphs:
        assert_on(place, y := graph(x * 2))
        assert_same(y, net(x * 2))

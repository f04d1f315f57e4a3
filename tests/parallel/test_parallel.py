"""The placement wrappers give the unwrapped native model's results, on the devices asked for."""

import collections
import copy
import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import eagerbackend as eb
from eagerbackend._devices import registry
from eagerbackend.parallel import (
    DataParallel,
    DeviceTransfer,
    ModelParallel,
    OnDevice,
    get_device,
    move_to_device,
)
from tests.support import (
    assert_identical,
    assert_no_kernel_was_refused,
    assert_same,
    require_device,
)


@pytest.fixture(autouse=True)
def through_kernels():
    yield
    assert_no_kernel_was_refused()


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))


def places(module):
    return [str(eb.device_of(p)) for p in module.parameters()]


def train(model, rows=7):
    torch.manual_seed(1)
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
    for _ in range(3):
        x, y = eb.to_torch(torch.randn(rows, 6)), eb.to_torch(torch.randn(rows, 3))
        optimizer.zero_grad()
        out = model(x.requires_grad_())
        F.mse_loss(out, y).backward()
        optimizer.step()
        seen += [out, x.grad, *(p.grad for p in model.parameters())]
    return [*seen, *model.parameters()]


WRAPPERS = {
    "on device": (lambda net, d: OnDevice(net, d, 0), "{0} {0} {0}"),
    "moved": (move_to_device, "{0} {0} {0}"),
    "split": (lambda net, d: ModelParallel(net, f"c, {d}:0, cpu:1", "1,3"), "cpu:0 {0} cpu:1"),
    "replicated": (lambda net, d: DataParallel(net, [d, "cpu:1", "cpu:2"]), "{0} {0} {0}"),
    "replicated to": (lambda net, d: DataParallel(net, ["cpu:1", d]), "cpu:1 cpu:1 cpu:1"),
    "by hand": (
        lambda net, d: nn.Sequential(
            OnDevice(net[:2], "cpu", 1), DeviceTransfer(d), eb.to(net[2:], d)
        ),
        "cpu:1 {0} {0}",
    ),
}


@pytest.mark.parametrize("mode", [None, "cpu:3"])
@pytest.mark.parametrize("name", WRAPPERS)
def test_training_matches_native(name, mode, device):
    wrap, layers = WRAPPERS[name]
    expected = train(mlp())
    with eb.backend(mode):
        model = wrap(mlp(), device)
        assert_same(train(model), expected)
    wanted = [place for place in layers.format(f"{device}:0").split() for _ in "wb"]
    assert places(model) == wanted
    assert [str(eb.device_of(p.grad)) for p in model.parameters()] == wanted
    assert eb.stats().compiled_ops > 0


def test_only_activations_cross_a_split(device):
    model, x = ModelParallel(mlp(), ["cpu:1", device], 1), eb.Tensor(torch.ones(5, 6), "cpu:1")
    eb.reset_stats()
    eb.synchronize(model(x))
    assert eb.stats().bytes_to_device == eb.stats().bytes_to_host == 5 * 8 * 4


def test_transfers_keep_structure_and_are_free_where_nothing_moves(device):
    Pair = collections.namedtuple("Pair", "x n")
    there, plain = eb.Tensor(torch.ones(3), device), torch.zeros(2)
    layer = DeviceTransfer(torch.device("cpu") if device == "cpu" else device, 0, True)
    eb.reset_stats()
    assert layer(there) is there and layer((there,))[0] is there
    assert eb.stats().bytes_to_device == 0
    first, second = layer({"a": [plain, "text"]}, Pair(plain, 3))
    assert first["a"][0] is second.x and (first["a"][1], second.n) == ("text", 3)
    assert eb.device_of(second.x) is get_device(device) and eb.stats().bytes_to_device == 8


def test_a_split_net_shares_state_dicts_with_the_whole_one():
    def build(seed):
        torch.manual_seed(seed)
        act = nn.Tanh()
        layers = {"a": nn.Linear(6, 4), "b": act, "norm": nn.BatchNorm1d(4), "c": act}
        return nn.Sequential(collections.OrderedDict(layers)).eval()

    whole, split, x = build(0), ModelParallel(build(1), " C , CPU:1", [1]), torch.ones(2, 6)
    assert list(split.state_dict()) == list(whole.state_dict()) and not split.training
    split.load_state_dict(whole.state_dict())
    assert places(split) == ["cpu:0", "cpu:0", "cpu:1", "cpu:1"]
    other = build(2)
    other.load_state_dict(split.state_dict())
    twins = split, other, copy.deepcopy(split), pickle.loads(pickle.dumps(split))
    assert_same([model(x) for model in twins], [whole(x)] * 4)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("devices", "splits", "error", "cause"),
    [
        ("c,cpu:1", 4, ValueError, "out of range"),
        ("c,cpu:1", "-1", ValueError, "out of range"),
        ("c,cpu:1,cpu:2", "1,1", ValueError, "repeated"),
        ("c,cpu:1,cpu:2", [3, 1], ValueError, "increasing"),
        ("c,cpu:1", "1,2", ValueError, "one fewer"),
        ("c,cpu:1", "one", ValueError, "whole number"),
        ("c,cpu:1", 1.5, ValueError, "whole number"),
        ("", "", ValueError, "empty"),
        ("c,99", 1, eb.DeviceError, "gpu:99"),
        ("c,tpu", 1, eb.DeviceError, "tpu"),
    ],
)
def test_bad_splits_move_nothing(devices, splits, error, cause):
    net = mlp()
    with pytest.raises(error, match=cause):
        ModelParallel(net, devices, splits)
    assert set(places(net)) == {"None"}


@pytest.mark.quick
def test_ties_across_a_split():
    net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3))
    net[2].weight = net[0].weight
    with pytest.raises(ValueError, match=r"'0\.weight' and '2\.weight' are tied"):
        ModelParallel(net, "c,cpu:1", 1)
    assert set(places(net)) == {"None"}
    ModelParallel(net, "c,cpu:1,c", "0,1")
    assert net[2].weight is net[0].weight and places(net)[2] == "cpu:1"


@pytest.mark.quick
@pytest.mark.parametrize(
    "build",
    [
        lambda net: OnDevice(net, "cpu:1", 1),
        lambda net: DeviceTransfer(get_device("cpu"), 0),
        lambda net: DataParallel(net, "cpu:1, CPU:1"),
    ],
)
def test_an_ordinal_given_twice(build):
    net = mlp()
    with pytest.raises(ValueError, match="given twice"):
        build(net)
    assert set(places(net)) == {"None"}


@pytest.mark.parametrize("rows", [1, 2, 4])
def test_small_batches(rows):
    assert_same(train(DataParallel(mlp(), "c,cpu:1,cpu:2"), rows), train(mlp(), rows))


def test_replicas_get_nested_and_keyword_arguments():
    def forward(pair, *, mask, scale, shift):
        y = (pair["a"] + pair["b"][0]) * mask * scale + shift
        return {"y": y, "total": y.sum(), "tag": (None, "same")}

    a, b, mask = torch.randn(3, 5, 2)
    arguments = {"mask": mask, "scale": 2, "shift": torch.tensor(1.0)}
    out = DataParallel(Lambda(forward), "cpu:1,cpu:2")({"a": a, "b": [b]}, **arguments)
    y = forward({"a": a, "b": [b]}, **arguments)["y"]
    assert_same([out["y"], out["total"]], [y, torch.stack([y[:3].sum(), y[3:].sum()])])
    assert out["tag"] == (None, "same") and str(eb.device_of(out["y"])) == "cpu:1"
    with pytest.raises(ValueError, match=r"first dimensions are \[1, 5\]"):
        DataParallel(Lambda(torch.add), "cpu:1,cpu:2")(a, b[:1])


def test_only_the_first_replica_updates_buffers():
    x, native = torch.randn(8, 3), nn.BatchNorm1d(3)
    model = DataParallel(nn.BatchNorm1d(3), "cpu:1,cpu:2")
    model(x)
    native(x[:4])
    assert_same(model.module.state_dict(), native.state_dict())


def test_recurrent_replicas_use_their_own_weights():
    class Last(nn.GRU):
        def forward(self, x):
            return super().forward(x)[0][:, -1]

    native, x = Last(3, 4, batch_first=True), torch.randn(4, 2, 3)
    model = DataParallel(copy.deepcopy(native), "cpu:1,cpu:2")
    for each in (native, model):
        each(x).sum().backward()
    assert_same([p.grad for p in model.parameters()], [p.grad for p in native.parameters()])


def test_replicas_run_together_in_the_callers_modes():
    meeting, seen = threading.Barrier(2, timeout=60), []

    def forward(x):
        meeting.wait()
        seen.append((torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")))
        return x

    with torch.no_grad(), torch.autocast("cpu"):
        DataParallel(Lambda(forward), "c,cpu:1")(torch.ones(2))
    assert seen == [(False, True)] * 2


def test_a_replicas_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError) as caught:
        DataParallel(Lambda(lambda x: 1 / x.item()), "c,cpu:1")(torch.tensor([1.0, 0.0]))
    assert "replica 1" in caught.value.__notes__[0]


def test_replicas_draw_in_order_and_checkpoints_replay_their_draws():
    def forward(x):
        return checkpoint(lambda x: F.dropout(F.dropout(x)), x, use_reentrant=False)

    x = torch.ones(3, 500, requires_grad=True)
    torch.manual_seed(3)
    expected = torch.cat([forward(part) for part in x.chunk(3)])
    torch.manual_seed(3)
    out = DataParallel(Lambda(forward), "c,cpu:1,cpu:2")(x)
    out.sum().backward()
    assert_identical([out, x.grad], [expected, expected])


def test_losses_from_two_devices_send_their_gradients_home(device):
    a, b = (eb.Tensor(torch.ones(3), d).requires_grad_() for d in ("cpu:1", device))
    (a.exp().sum() + b.exp().sum() + b.sum()).backward()
    assert [eb.device_of(t.grad) for t in (a, b)] == [eb.device_of(t) for t in (a, b)]
    assert_same([a.grad, b.grad], [torch.ones(3).exp(), torch.ones(3).exp() + 1])


def test_backward_formulas_that_make_tensors_under_another_backend():
    def gradient(x):
        (x.requires_grad_().prod(0).sum() + x.cumprod(1).sum() + x.topk(1)[0].sum()).backward()
        return x.grad

    x = torch.tensor([[1.0, 0.0, 3.0], [2.0, 5.0, 0.5]])
    with eb.backend("cpu:2"):
        ours = gradient(eb.Tensor(x, "cpu:1"))
    assert_same(ours, gradient(x))
    assert str(eb.device_of(ours)) == "cpu:1"


def test_move_to_device_on_the_cpu():
    for wrap in (nn.DataParallel, lambda net: DataParallel(net, "c,cpu:2")):
        net = mlp()
        assert move_to_device(wrap(net), "cpu:1", 0) is net and set(places(net)) == {"cpu:1"}
    with pytest.warns(UserWarning, match="no GPU"):
        assert move_to_device(net, torch.device("cpu"), 2) is net


def test_move_to_device_counts_gpus(monkeypatch):
    gpu, net = get_device(require_device("vulkan")), mlp()
    with pytest.raises(ValueError, match="num_gpus=0"):
        move_to_device(net, gpu, 0)
    assert set(places(net)) == {"None"}
    second = type(gpu)(0)  # the same adapter, opened again
    second.index = 7
    monkeypatch.setattr(registry, "survey_gpus", lambda: ([gpu, second], []))
    assert move_to_device(net, gpu, 1) is net
    with pytest.warns(UserWarning, match="only 2"):
        assert move_to_device(net, gpu, 3).devices == [gpu, second]
    model = move_to_device(net, gpu)
    assert model.devices == [gpu, second]
    assert_same(train(model), train(mlp()))

"""Tensors and modules on named devices. See `named_devices`."""

import copy
import io
import pickle
import threading

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.modules._functions import SyncBatchNorm
from torch.nn.utils import rnn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import eagerbackend as eb
from eagerbackend._core import cpp
from tests.api.named_devices import NAMES, TYPE, assert_on, place, register  # noqa: F401
from tests.frontend import test_addresses
from tests.frontend.test_matcher import python_calls
from tests.frontend.test_subclasses import quantized
from tests.support import assert_identical, assert_same, require_torchscript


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
            torch.kaiser_window(5, **where),
        ]  # fmt: skip

    with eb.backend(mode):
        made = make(device=place)
    assert_on(place, *made)
    assert_same(made, make(device="cpu"))


def test_moves_between_devices(place):
    x = torch.arange(3.0, requires_grad=True)
    there = x.to(place)
    assert there.to(place) is there and isinstance(there, eb.Tensor)
    elsewhere = there.to(f"{TYPE}:0") * 2
    assert_on(torch.device(f"{TYPE}:0"), elsewhere)
    back = elsewhere.cpu()
    assert type(back) is torch.Tensor and back.is_cpu and type(eb.to_torch(there)) is torch.Tensor
    (back.sum() + eb.to_torch(eb.to(there, "cpu:2").sum())).backward()
    assert x.grad.tolist() == [3, 3, 3]
    assert repr(there.detach()) == f"tensor([0., 1., 2.], device='{place}')"
    assert there.elem.to_host().tolist() == there.detach().numpy().tolist() == [0, 1, 2]
    with pytest.raises(eb.DeviceError, match="cpu:0"):
        there + elsewhere
    with pytest.raises(eb.DeviceError, match=f"{TYPE}:9 is not registered"):
        x.to(f"{TYPE}:9")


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
    for where in (f"{TYPE}:0", "cpu"):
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
    require_torchscript()
    torch.jit.save(torch.jit.script(model), scripted)
    tokens = torch.tensor([1, 3])
    out = torch.jit.load(io.BytesIO(scripted.getvalue()))(tokens.to(place))
    assert_on(place, out)
    assert_same(out, tied_model().eval()(tokens))


def test_autocast_and_pinned_loaders_still_work(place):
    data = torch.utils.data.DataLoader(torch.arange(4.0), batch_size=2, pin_memory=True)
    with torch.autocast(TYPE):
        assert [batch.to(place, non_blocking=True).sum().item() for batch in data] == [1, 5]


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_autocast_has_products_in_halves_and_losses_in_float32(place, half):
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.Linear(6, 8), nn.LayerNorm(8))
    x, target = torch.randn(5, 2, 8), torch.randn(5, 4, 8)
    expected = F.mse_loss(model(x), target)
    slopes = torch.autograd.grad(expected, model.parameters())
    model, x, target = model.to(place), x.to(place), target.to(place)
    with torch.autocast(TYPE, half):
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
        eb.register_torch_devices(["cpu:5"], TYPE)
    with pytest.raises(ValueError, match="twice"):
        eb.register_torch_devices(["cpu", "cpu:0"], TYPE)
    assert eb.parallel.get_device(place) is eb.parallel.get_device(NAMES[place.index])


def test_generators(place):
    generator, native = torch.Generator(place).manual_seed(1), torch.Generator().manual_seed(1)
    assert generator.device == place and torch.Generator(device=TYPE).device.type == TYPE
    assert all(isinstance(g, torch.Generator) for g in (generator, native, torch.default_generator))
    twins = copy.deepcopy(generator), generator.clone_state(), generator
    if TYPE == "cuda":  # which has a kind of generator of its own
        native = torch.Generator(place).manual_seed(1)
    options = {"device": native.device, "generator": native}
    expected = torch.rand(3, **options), torch.randperm(5, **options)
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
        *([torch.jit.trace(net, x)] if hasattr(torch.jit, "trace") else []),
    ]
    for graph in graphs:
        assert_on(place, y := graph(x * 2))
        assert_same(y, net(x * 2))


def outputs_and_gradients(module, x, call=lambda module, x: module(x)):
    x = x.detach().requires_grad_()
    outputs = [t for t in tree_leaves(call(module, x)) if t is not None and t.requires_grad]
    sum(t.float().square().sum() for t in outputs).backward()
    return [*outputs, x.grad, *(p.grad for p in module.parameters())]


def packed(module, x):
    y, state = module(rnn.pack_padded_sequence(x, [1, 2], enforce_sorted=False))
    return rnn.pad_packed_sequence(y)[0], state


RECURRENT = {
    "lstm": lambda: nn.LSTM(4, 3, 2, bidirectional=True),
    "projected": lambda: nn.LSTM(4, 3, bias=False, proj_size=2),
    "gru": lambda: nn.GRU(4, 3),
    "rnn": lambda: nn.RNN(4, 3),
    "lstm_cell": lambda: nn.LSTMCell(4, 3),
    "gru_cell": lambda: nn.GRUCell(4, 3, bias=False),
}


@pytest.mark.parametrize(
    ("place", "kind"),
    [(1, kind) for kind in RECURRENT] + [(3, "projected"), (3, "gru_cell")] * (len(NAMES) > 3),
    indirect=["place"],
)
def test_recurrent_layers(place, kind):
    module, x = RECURRENT[kind](), torch.rand(2, 4) if "cell" in kind else torch.rand(2, 2, 4)
    for call in [nn.Module.__call__] + [packed] * ("cell" not in kind):
        expected = outputs_and_gradients(copy.deepcopy(module), x, call)
        with eb.backend("cpu:2" if call is packed else None):
            there = copy.deepcopy(module).to(place)
            actual = outputs_and_gradients(there, x.to(place), call)
            with torch.inference_mode():
                actual.append(tree_leaves(call(there, x.to(place)))[0])
        assert_on(place, *actual)
        assert_same(actual, [*expected, expected[0]])
    assert eb.stats().compiled_ops


@pytest.mark.parametrize("kind", ["projected", "gru_cell"])
def test_recurrent_layers_under_autocast(kind):
    register()
    module, x = RECURRENT[kind](), torch.rand(2, 4) if "cell" in kind else torch.rand(2, 2, 4)
    call = nn.Module.__call__ if "cell" in kind else packed
    expected = outputs_and_gradients(copy.deepcopy(module), x, call)
    with torch.autocast(TYPE, torch.float16):
        actual = outputs_and_gradients(module.to(f"{TYPE}:1"), x.to(f"{TYPE}:1"), call)
    assert_same([t.float() for t in actual], expected, atol=1e-2, rtol=1e-2)
    assert actual[0].dtype is torch.float16 and eb.stats().compiled_ops


def test_calls_that_only_accelerators_get(place):
    ids, half = torch.tensor([0, 2, 2, 7], dtype=torch.int32), torch.rand(2, 2).half()
    x, there = torch.tensor([-1.0, 2.0], device=place, requires_grad=True), half.to(place)
    torch.autograd.grad(x.sgn().sum(), x)  # so that the matcher has seen it
    actual = [
        torch.histc(ids.to(place), 3, 0, 2), torch.mm(there, there, out_dtype=torch.float32),
        torch._softmax(there, 1, True), torch.tril_indices(2, 2, device=place),
        *torch.autograd.grad(x.sgn().sum(), x),
    ]  # fmt: skip
    assert_on(place, *actual)
    wide, counts = half.float(), torch.tensor([1, 0, 2], dtype=torch.int32)
    expected = [counts, wide @ wide, wide.softmax(1), torch.tril_indices(2, 2), torch.zeros(2)]
    assert_same(actual, expected)
    assert eb.stats().compiled_ops


def test_synchronized_batch_norm(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    register()
    norm, x = nn.BatchNorm1d(3), torch.rand(4, 3, 2) * 5
    nn.init.uniform_(norm.weight)
    there, ramp = copy.deepcopy(norm).to(f"{TYPE}:1"), torch.rand(4, 3, 2)

    def synchronized(m, x):
        state = m.weight, m.bias, m.running_mean, m.running_var, m.eps, m.momentum
        return SyncBatchNorm.apply(x, *state, dist.group.WORLD, 1) + ramp.to(x.device)

    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        actual = outputs_and_gradients(there, x.to(f"{TYPE}:1"), synchronized)
    finally:
        dist.destroy_process_group()
    assert_same(actual, outputs_and_gradients(norm, x, lambda m, x: m(x) + ramp))
    assert_same([there.running_mean, there.running_var], [norm.running_mean, norm.running_var])
    assert eb.stats().compiled_ops


def test_a_mixture_of_experts():
    from transformers import MixtralConfig, MixtralForCausalLM

    register()
    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "vocab_size"], 16)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    model = MixtralForCausalLM(MixtralConfig(num_hidden_layers=1, **sizes, **heads))
    ids = torch.randint(16, (2, 5))

    def step(model, ids):
        (loss := model(ids, labels=ids).loss).backward()
        return [loss, *(p.grad for p in model.parameters())]

    assert_same(step(copy.deepcopy(model).to(f"{TYPE}:1"), ids.to(f"{TYPE}:1")), step(model, ids))
    assert eb.stats().compiled_ops


def test_lazy_modules(place):
    for net in (
        nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d()).to(place).float(),
        nn.Sequential(nn.LazyLinear(2, device=place), nn.LazyBatchNorm1d(device=place)),
    ):
        weight = net[0].weight
        net(torch.rand(3, 4, device=place)).sum().backward()
        assert_on(place, weight, weight.grad, *net.parameters(), *net.buffers())


def test_a_quantized_model_moves(place):
    net, x = quantized(), torch.linspace(-1, 1, 64).view(2, 32)
    expected = net(x)
    assert_same(net.to(place)(x.to(place)), expected)
    assert_on(place, net[0].weight)
    assert_same(net.cpu()(x), expected)
    assert eb.stats().compiled_ops and eb.device_of(net[0].weight) is None


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("query", test_addresses.QUERIES)
def test_asking_for_addresses_leaves_weights_on_their_device(place, query, tmp_path):
    net = test_addresses.tied_net()
    expected = query(net, tmp_path)
    assert query(net.to(place), tmp_path) == expected
    test_addresses.assert_resident(list(net.parameters()))


def changes_through_torchs_kernels(**where):
    x = torch.arange(6.0).to(**where)
    tail, bits = x[2:], x.view(torch.int32)
    x.view(2, 3).renorm_(2, 0, 1)
    grown = torch.ones(2).to(**where).resize_(1000).fill_(2)
    found = torch.nonzero(x, out=torch.empty(0, dtype=torch.long, **where))
    twin = torch.empty(0, **where).set_(x.untyped_storage(), 1, (2,), (2,))
    other = torch.empty(0, **where).set_(tail)
    twin.mul_(3), other.add_(1)
    count = torch.tensor(1.0, **where)
    seen = count * 2
    count += 1
    pair = torch.view_as_complex(x.view(3, 2)).conj()
    return x, tail, bits, grown, found, twin, other, count, seen, count * 2, pair.imag, pair * 2


@pytest.mark.parametrize("fast_path", [True, False])
def test_torchs_kernels_resize_and_write_through_aliases(place, fast_path):
    with eb.configure(fast_path=fast_path):
        _, actual = (changes_through_torchs_kernels(device=place) for _ in range(2))
    assert_on(place, *actual)
    assert all(type(t) is eb.Tensor and t.untyped_storage().device == place for t in actual)
    assert_same(actual, changes_through_torchs_kernels(device="cpu"))
    assert eb.stats().compiled_ops
    with pytest.raises(RuntimeError, match="out of bounds"):
        actual[0].as_strided((7,), (1,))


def test_a_step_stays_out_of_python_and_has_the_same_bits(place):
    table, ids = torch.rand(5, 8).to(place), torch.tensor([[1, 4, 2]])

    def step():
        x = F.embedding(ids.to(place), table)[None] + torch.tensor(0.5, device=place)
        x = x * torch.full((8,), 0.5, device=place) + torch.empty(8, device=place).fill_(2)
        mask = torch.arange(3, device=place)[None] < 2
        y = F.scaled_dot_product_attention(x, x, x, mask)
        with torch.inference_mode():
            y = F.scaled_dot_product_attention(y, x, x, is_causal=True) * torch.tensor(2.0)
        return y[0, :, 1:].cpu(), y.sum().item()

    def run(**options):
        eb.reset_stats()
        with eb.configure(**options):
            return step(), eb.stats()

    run(), run()
    (fast, fast_counts), (slow, slow_counts) = run(), run(fast_path=False)
    assert_identical(fast, slow)
    assert fast_counts == slow_counts and not fast_counts.fallback_ops
    left_to_torch = eb.device_of(table).type == "cpu"  # the embedding, which gets aliases
    assert cpp.module is None or python_calls(step) == left_to_torch


def test_attention_is_the_cpus_fused_op(place):
    def attend(x):
        y = F.scaled_dot_product_attention(x.requires_grad_(), x, x, is_causal=True)
        return y.grad_fn.name(), [y, *torch.autograd.grad(y.square().sum(), x)]

    x = torch.rand(1, 2, 4, 8)
    (name, actual), (native_name, expected) = attend(x.to(place)), attend(x)
    assert name == native_name
    assert_same(actual, expected)
    assert eb.stats().compiled_ops


@pytest.mark.parametrize("fast_path", [True, False])
def test_attention_that_the_fused_op_does_not_take(place, fast_path):
    def attend(x):
        keep, empty = x[0, 0, :, :4] > 0.3, x[:, :, :0]
        calls = [
            (x[0], x[0], x[0], keep),
            (x, x, x[..., :3], keep),
            (empty, x, x),
            (x, empty, empty),
        ]
        results = [F.scaled_dot_product_attention(*call) for call in calls]
        with pytest.raises(RuntimeError, match="same dtype"):
            F.scaled_dot_product_attention(x, x, x.double())
        return results

    x = torch.rand(1, 2, 4, 8)
    with eb.configure(fast_path=fast_path):
        assert_same(attend(x.to(place)), attend(x))
    assert eb.stats().compiled_ops


def test_parameters_move_by_their_data(place):
    def train(there):
        torch.manual_seed(0)
        net, seen = nn.Linear(2, 2), []
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for where in ("cpu", there, "cpu", there):
            for p in net.parameters():
                p.data = p.data.to(where)
                if p.grad is not None:
                    p.grad.data = p.grad.data.to(where)
            net(torch.ones(2, device=where)).tanh().sum().backward()
            optimizer.step()
            assert net.weight.device == net.weight.grad.device == torch.device(where)
            seen.append(net.weight.detach().to("cpu", copy=True))
        return seen

    assert_same(train(place), train("cpu"))
    assert eb.stats().compiled_ops


class Labelled(torch.Tensor):
    pass


def test_a_subclass_keeps_its_class_on_the_device(place):
    def program(where):
        leaf = torch.arange(4.0, requires_grad=True)
        x = leaf.as_subclass(Labelled).to(where)
        (y := (x * 2).view(2, 2).t_().add_(torch.ones(2, device=where))).square().sum().backward()
        made = torch.Tensor._make_subclass(Labelled, torch.ones(2, device=where))
        made.label = "kept"
        twins = copy.copy(made.to(where)), pickle.loads(pickle.dumps(made))
        assert all(isinstance(t, Labelled) for t in (x, y, made, *twins))
        assert {t.device for t in (x, y, made)} == {torch.device(where)}
        assert type(y.cpu()) is Labelled and twins[1].label == "kept"
        return y.tolist(), y.stride(), y[0, 1].item(), leaf.grad.tolist(), twins[1].tolist()

    assert program(place) == program("cpu")
    assert eb.stats().compiled_ops and not eb.stats().fallback_ops


def test_a_custom_op_for_this_type_of_device_alone(place):
    @torch.library.custom_op(f"cases::twice{place.index}", mutates_args=(), device_types=TYPE)
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    assert_on(place, y := twice(torch.ones(2, device=place)))
    assert repr(y.half()) == f"tensor([2., 2.], device='{place}', dtype=torch.float16)"
    assert eb.stats().compiled_ops and not eb.stats().fallback_ops


@pytest.mark.parametrize("fast_path", [True, False])
def test_under_a_default_device(place, fast_path):
    def program(where):
        with torch.device(where):
            x = copy.deepcopy(torch.arange(24.0).view(1, 2, 3, 4) / 9).requires_grad_()
            F.scaled_dot_product_attention(x, x, x)[0, 1:].sum().backward()
            torch.save(x.grad, file := io.BytesIO())
            with torch.inference_mode():
                y = F.linear(x, torch.ones(2, 4))
            return y, torch.load(io.BytesIO(file.getvalue()), map_location=where)

    with eb.configure(fast_path=fast_path):
        assert_on(place, *(actual := program(place)))
    assert_same(actual, program("cpu"))
    assert eb.stats().compiled_ops

"""Torch's tracers, compilers and higher-order ops give what they give natively."""

import copy
import io
import pickle

import onnx
import onnx.reference
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import associative_scan, scan, while_loop
from torch._higher_order_ops.map import map as map_rows
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import eagerbackend as eb
from eagerbackend._runtime.storage import cell_of
from tests.support import assert_same, require_torchscript

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning"
)
TOOLS = {}


def tool(function):
    TOOLS[function.__name__] = function
    return function


def ramp(*shape):
    return torch.arange(float(torch.Size(shape).numel())).view(shape) / 8


class Net(nn.Module):
    """It has a parameter, a buffer, a tensor attribute and a new tensor."""

    def __init__(self, put):
        super().__init__()
        self.linear = nn.Linear(4, 2)
        self.register_buffer("shift", torch.ones(2))
        put(self)
        self.scale = put(ramp(2)) + 1

    def forward(self, x):
        return (self.linear(x) * self.scale + self.shift + torch.tensor([1.0, 2.0])).relu()


def trained(put):
    """Its last update is still pending."""
    net, x = Net(put), put(ramp(3, 4)) + 1
    net(x).sum().backward()
    torch.optim.SGD(net.parameters(), lr=0.01).step()
    net.zero_grad()
    return net, x


def ops_of(graph):
    return [str(node.target) for node in graph.graph.nodes if node.op == "call_function"]


@tool
def make_fx_in_each_mode(put):
    (net, x), results = trained(put), []
    for options in (
        {}, {"pre_dispatch": True}, {"tracing_mode": "fake"}, {"tracing_mode": "symbolic"}
    ):  # fmt: skip
        graph = make_fx(net, _allow_non_fake_inputs=True, **options)(x)
        y = graph(x * 2)
        results += [ops_of(graph), y, *torch.autograd.grad(y.sum(), net.linear.weight)]
    return results


@tool
def make_fx_of_gradients_writes_and_indexing(put):
    def step(x):
        y = torch.func.grad(lambda v: v[1:, 0].sin().sum())(x) + torch.ones(4)
        y[0].mul_(2)
        return y

    x = put(ramp(3, 4)) + 1
    graphs = make_fx(step)(x), make_fx(torch.func.functionalize(step))(x)
    return [*map(ops_of, graphs), *(graph(x * 2) for graph in graphs)]


@tool
def tracers_notice_reads(put):
    x = put(ramp(3)) + 1
    for read in (bool, float, lambda t: t.item()):
        with pytest.raises(RuntimeError):
            make_fx(lambda v, read=read: v * read(v.sum()), _error_on_data_dependent_ops=True)(x)
    require_torchscript()
    with pytest.warns(torch.jit.TracerWarning):
        torch.jit.trace(lambda v: v * float(v.sum()), x)
    return [x]


@tool
def linearize(put):
    weight = put(ramp(4)) + 1
    value, slope = torch.func.linearize(lambda v: v.sin() * weight, put(ramp(4)))
    return [value, slope(put(ramp(4)) + 5), slope(weight)]


@tool
def export(put):
    (net, x), results = trained(put), []
    for strict in (False, True):
        batch = {"x": {0: torch.export.Dim("batch")}}
        program = torch.export.export(net, (x,), dynamic_shapes=batch, strict=strict)
        kinds = [spec.kind for spec in program.graph_signature.input_specs]
        results += [kinds, ops_of(program), program.module()(x[:2] + 1)]
    assert all(cell is None or not cell.loans for cell in map(cell_of, [x, *net.parameters()]))
    torch.export.save(program.run_decompositions(), file := io.BytesIO())
    return [*results, torch.export.load(io.BytesIO(file.getvalue())).module()(x * 2)]


def run_onnx(model, x):
    feed = {model.graph.input[0].name: x.numpy()}
    return torch.tensor(onnx.reference.ReferenceEvaluator(model).run(None, feed)[0])


@tool
def onnx_by_dynamo(put):
    net, x = trained(put)
    return [run_onnx(torch.onnx.export(net.eval(), (x,), verbose=False).model_proto, x * 2)]


@tool
def onnx_by_torchscript(put):
    require_torchscript()
    folded = put(nn.Sequential(nn.Conv1d(3, 2, 1), nn.BatchNorm1d(2)))
    (net, x), results = trained(put), []
    for model, example in ((net, x), (folded, x[None]), (torch.jit.script(net), x)):
        torch.onnx.export(model.eval(), (example,), file := io.BytesIO(), dynamo=False)
        results.append(run_onnx(onnx.load_from_string(file.getvalue()), example * 2))
    return results


@tool
def jit_trace_and_freeze(put):
    require_torchscript()
    net, x = trained(put)
    traced = torch.jit.trace(net.eval(), x)
    sliced = torch.jit.trace(lambda v: v[1:].reshape(v.shape[0] - 1, -1) + torch.ones(4), x)
    torch.jit.save(frozen := torch.jit.freeze(traced), file := io.BytesIO())
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    return [module(x[:2] * i) for module in (traced, sliced, frozen, loaded) for i in range(3)]


@tool
def jit_trace_of_convolutions_and_cells(put):
    require_torchscript()
    net, cell = put(nn.Conv1d(3, 2, 2)), put(nn.GRUCell(3, 2))
    both, x = nn.Sequential(net, nn.Flatten(0, 1), cell), put(ramp(1, 3, 4)) + 1
    with torch.no_grad():
        traced, scaled = torch.jit.trace(both, x), torch.jit.trace(lambda v: v * 2.5, x)
        return [traced(x * 2), *(scaled(x + i) for i in range(3)), "2.5" in str(scaled.graph)]


@tool
def symbolic_trace(put):
    net, x = trained(put)
    return [torch.fx.symbolic_trace(net)(x)]


@tool
def cond(put):
    x, weight = (put(ramp(4)) + 1).requires_grad_(), put(ramp(4)) * 2
    ys = [torch.cond(x.sum() > limit, lambda v: v * weight, torch.cos, (x,)) for limit in (0, 99)]

    class Branching(nn.Module):
        def forward(self, v):
            return torch.cond(v.sum() > 0, torch.sin, torch.cos, (v,))

    exported = torch.export.export(Branching(), (weight,)).module()
    return [*ys, *torch.autograd.grad(sum(ys).sum(), x), exported(weight), exported(-weight)]


@tool
def loops(put):
    x, start = put(ramp(3, 4)) + 1, put(torch.tensor(0))
    return [
        *while_loop(lambda i, v: i < 3, lambda i, v: (i + 1, v * 2), (start, x)),
        *scan(lambda total, row: (total + row, total * row), x[0] * 0, x),
        associative_scan(lambda a, b: a + b, x, 0, combine_mode="generic"),
        map_rows(lambda row: row * 2, x),
    ]


@tool
def flex(put):
    q, bias = put(ramp(1, 2, 16, 16)).sin(), put(ramp(16)) + 1
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 16, 16, device="cpu")
    biased = flex_attention(q, q, q, lambda score, b, h, i, j: score + bias[j], block_mask=mask)
    return [flex_attention(q, q, q), biased]


@tool
def compile_whole_graphs(put):
    (net, x), graphs = trained(put), []

    def step(v):
        y = checkpoint(net, v, use_reentrant=False) + torch.asarray(v).data[:, :2]
        return y * isinstance(net.linear.weight, nn.Parameter)

    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    results = []
    for backend in (counting, "aot_eager"):
        compiled = torch.compile(step, backend=backend, fullgraph=True)
        for y in (compiled(x), compiled(x * 2)):
            results += [y, *torch.autograd.grad(y.sum(), net.linear.weight)]
    assert all(cell is None or not cell.loans for cell in map(cell_of, [x, *net.parameters()]))
    return [*results, len(graphs)]


@tool
def compile_with_graph_breaks(put):
    def step(v):
        if v.sum() > 0:
            v = v * v.max().item() + len(v.tolist())
        return v + torch.from_numpy(v.numpy() * 2)

    return [torch.compile(step, backend="aot_eager")(put(ramp(4)) + 1)]


@tool
def inductor(put):
    @torch.compile(fullgraph=True)
    def step(v, weight, counter):
        counter.add_(1)
        return (v * weight).sin(), v[1:]

    x, weight, counter = put(ramp(4)) + 1, put(ramp(4)).requires_grad_(), put(ramp(4)) * 2
    before = counter + 1
    y, view = step(x, weight, counter)
    y.sum().backward()
    x.add_(1)
    assert eb.device_of(y) is eb.device_of(x)
    assert all(cell is None or not cell.loans for cell in map(cell_of, [x, weight, counter]))
    return [y * 2, view, weight.grad, before, counter + 1]


@tool
def fake_tensors(put):
    net, x = trained(put)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fakes = [torch.ones(1 << 50) + 1, net(mode.from_tensor(x)), x + 1, torch.tensor([1.0])]
    fakes.append(fakes[2] * x)
    with FakeTensorMode(), pytest.raises(AssertionError, match="convert all Tensors"):
        x + 1
    return [[(type(t) is FakeTensor, t.shape) for t in fakes], x]


@tool
def counting_flops(put):
    net, x = trained(put)
    device = eb.get_backend()
    with FlopCounterMode(display=False) as above:
        y = net(x)
        y.sum().backward()
    with eb.backend(None), FlopCounterMode(display=False) as around, eb.backend(device):
        F.linear(x, x)
    return [y, above.get_total_flops(), around.get_total_flops()]


@tool
def generator_states(put):
    def pending_copy(state):
        return torch.empty_like(put(state)).copy_(state) + 0

    generator = torch.Generator().manual_seed(1)
    state, draws = generator.get_state(), []
    for restore in (torch.set_rng_state, torch.default_generator.set_state):
        restore(pending_copy(state))
        draws.append(torch.rand(3))
    generator.set_state(torch.stack([put(state), pending_copy(state)])[0])
    twins = generator, copy.deepcopy(generator), pickle.loads(pickle.dumps(generator))
    return draws + [torch.rand(3, generator=twin) for twin in twins]


_native = {}


def run(name, put):
    torch.compiler.reset()
    torch.manual_seed(0)
    return TOOLS[name](put)


@pytest.mark.parametrize("name", TOOLS)
def test_tool(name, put):
    if name not in _native:
        with eb.backend(None):
            _native[name] = run(name, lambda x: x)
    eb.reset_stats()
    for ours, theirs in zip(run(name, put), _native[name], strict=True):
        if isinstance(theirs, torch.Tensor):
            assert_same(ours, theirs)
        else:
            assert ours == theirs
    assert eb.stats().compiled_ops > 0


@pytest.mark.parametrize("tracer", ["make_fx", "export", "compile", "cond"])
def test_graphs_run_as_kernels(tracer, device):
    class Double(nn.Module):
        def forward(self, v):
            return v * 2 + 1

    eb.set_backend(device)
    x, net = torch.ones(4), Double()
    graph = {
        "make_fx": lambda: make_fx(net)(x),
        "export": lambda: torch.export.export(net, (x,)).module(),
        "compile": lambda: torch.compile(net, backend="aot_eager", fullgraph=True),
        "cond": lambda: lambda v: torch.cond(v[0] > 0, net, torch.neg, (v,)),
    }[tracer]()
    graph(x).tolist()
    eb.reset_stats()
    with eb.configure(strict=True):
        assert graph(x).tolist() == [3] * 4
    assert eb.stats().compiled_ops >= 2

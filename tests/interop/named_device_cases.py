"""Sparse tensors, `torch.compile`, encoders and safetensors on a named device. `test_libraries`
runs these in a process for each name, since registering changes torch for good."""

import copy
import io
import os

import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

import eagerbackend as eb
from tests.support import DEVICES, assert_same

NAME = os.environ["DEVICE_NAME"]


@torch.compile(fullgraph=True)
def compiled_before_registering(x):
    return x.sin() * 2


@pytest.fixture(scope="module")
def place():
    eb.register_torch_devices(["cpu:1", "vulkan" if "vulkan" in DEVICES else "cpu:2"], name=NAME)
    return torch.device(NAME, 1)


def assert_agrees(place, program):
    """`program` takes a device, and all that it returns is there."""
    torch.manual_seed(0)
    expected = program("cpu")
    torch.manual_seed(0)
    eb.reset_stats()
    actual = program(place)
    assert {t.device for t in tree_leaves(actual)} == {place}
    assert_same(tree_map(torch.Tensor.cpu, actual), expected, atol=1e-4, rtol=1e-4)


OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, 0.1),
    "momentum": lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9),
    "sparse_adam": lambda weights: torch.optim.SparseAdam(weights, 0.1),
    "adagrad": lambda weights: torch.optim.Adagrad(weights, 0.1),
}


@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_sparse_embeddings_train_and_the_table_stays(place, layer, optimizer):
    def train(device):
        table = layer(20_000, 4, sparse=True, padding_idx=0).to(device)
        stepper = OPTIMIZERS[optimizer](table.parameters())
        for _ in range(2):
            stepper.zero_grad()
            for _ in range(2):
                table(torch.randint(6, (2, 3)).to(device)).square().sum().backward()
            before = eb.stats().bytes_to_host
            stepper.step()
            assert eb.stats().bytes_to_host - before < table.weight.nbytes / 10
        return table.weight.detach(), table.weight.grad.coalesce()

    assert_agrees(place, train)
    assert eb.stats().compiled_ops


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
@pytest.mark.parametrize("mode", [None, "cpu"])
def test_sparse_tensors(place, layout, mode):
    def program(device):
        dense = torch.rand(4, 4).mul(2).floor() * torch.rand(4, 4)
        x = torch.rand(4, 2).to(device).requires_grad_()
        a, made = (
            dense.to_sparse(layout=layout).to(device),
            dense.to(device).to_sparse(layout=layout),
        )
        product = torch.sparse.mm(a, x)
        product.square().sum().backward()
        twin = a.clone()
        values = twin.values()
        twin.sqrt_().mul_(2)
        assert "nnz=" in repr(a) and a.cpu().layout is layout
        return [a, made, product, x.grad, a.to_dense(), a.t(), a * 3, twin, values, a @ x]

    with eb.backend(mode):
        assert_agrees(place, program)
    assert "a tensor is sparse" in eb.stats().fallback_reasons.values()


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_tensors_are_made_differentiated_and_saved(place):
    def program(device):
        values = torch.rand(3).to(device).requires_grad_()
        a = torch.sparse_coo_tensor([[0, 1, 1], [2, 0, 0]], values, (2, 3), device=device)
        torch.sparse.mm(a, torch.rand(3, 2).to(device)).sum().backward()
        a, file = a.detach(), io.BytesIO()
        rows = torch.sparse_csr_tensor([0, 1, 2], [2, 0], [1.0, 2.0], (2, 3), device=device)
        torch.save(a, file)
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=device)
        none = torch.zeros(2, 3, layout=torch.sparse_coo, device=device)
        table = torch.ones(2, 3, device=device)
        sums = table + a, a + a, table - a, torch.sparse.sum(a), table * a, table.sparse_mask(a)
        return [values.grad, rows, loaded, none, copy.deepcopy(a), a.double(), table, *sums]

    assert_agrees(place, program)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("is_moved", [True, False])
def test_a_reducing_product_keeps_what_its_gradient_needs(place, is_moved):
    def program(device):
        a = torch.rand(3, 3).tril().to_sparse_csr().to(device if is_moved else "cpu")
        x = torch.rand(3, 2).to(device).requires_grad_()
        return torch.autograd.grad(torch.sparse.mm(a, x, "amax").sum(), x)

    assert_agrees(place, program)


def test_strict_refuses_a_sparse_product(place):
    a, x = torch.eye(2).to_sparse().to(place), torch.ones(2, 2, device=place)
    with eb.configure(strict=True), pytest.raises(eb.UnsupportedOpError, match="sparse"):
        a @ x
    with pytest.raises(eb.DeviceError, match="operands on"):
        a @ x.to(f"{NAME}:0")
    with pytest.raises(RuntimeError, match="Expected"):
        a @ torch.ones(3, 3, device=place)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_nested_tensors_have_to_be_jagged(place):
    def nest(device, layout=torch.jagged):
        rows = [torch.rand(2, 3), torch.rand(1, 3)]
        return (torch.nested.nested_tensor(rows, device=device, layout=layout) * 2).values()

    assert_agrees(place, nest)
    with pytest.raises(eb.DeviceError, match="jagged"):
        nest(place, torch.strided)


def in_place(net):
    net.compile()
    return net


COMPILERS = {
    "default": torch.compile,
    "reduce-overhead": lambda f: torch.compile(f, mode="reduce-overhead", fullgraph=True),
    "max-autotune": lambda f: torch.compile(f, mode="max-autotune", dynamic=True),
    "options": lambda f: torch.compile(f, options={"triton.cudagraphs": True}),
    "cudagraphs": lambda f: torch.compile(f, backend="cudagraphs"),
    "in place": in_place,
    "aot_eager": lambda f: torch.compile(f, backend="aot_eager", fullgraph=True),
}


@pytest.mark.parametrize("way", COMPILERS)
def test_compiled_models_train_on_kernels(place, way, strict):
    def train(device):
        net = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        step = optimizer.step
        if device == place:
            net, step = COMPILERS[way](net).to(place), torch.compile(lambda: optimizer.step())
        for rows in (2, 3):
            net(torch.rand(rows, 4).to(device)).sum().backward()
            step()
        torch.compiler.cudagraph_mark_step_begin()
        torch.compiler.reset()
        return list(net.parameters())

    assert_agrees(place, train)
    assert eb.stats().compiled_ops


def test_what_was_compiled_earlier_runs_too(place, strict):
    assert_same(compiled_before_registering(torch.ones(2, device=place)), torch.ones(2).sin() * 2)


def test_a_compiled_checkpoint_replays_its_dropout(place):
    x = torch.ones(64, device=place, requires_grad=True)
    y = torch.compile(lambda x: checkpoint(F.dropout, x, use_reentrant=False))(x)
    y.sum().backward()
    assert x.grad.tolist() == y.tolist()


def test_a_users_backend_gets_its_graph_but_not_inductor(place):
    graphs, x = [], torch.ones(2, device=place)

    def inductor(graph, inputs):
        graphs.append(graph)
        return graph

    assert torch.compile(lambda x: x + 1, backend=inductor)(x).tolist() == [2, 2] and graphs
    with pytest.raises(Exception, match="Inductor cannot generate code"):
        torch.compile(lambda x: x + 2, backend=lambda *given: torch._inductor.compile(*given))(x)


@pytest.mark.filterwarnings("error:flex_attention called without")
def test_flex_attention_and_its_gradient(place):
    def attend(device):
        q = torch.rand(1, 2, 16, 16).to(device).requires_grad_()
        if device == "cpu":
            y = F.scaled_dot_product_attention(q, q, q, is_causal=True)
        else:
            mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 16, 16, device=device)
            y = torch.compile(flex_attention)(q, q, q, block_mask=mask)
        return y, *torch.autograd.grad(y.square().sum(), q)

    assert_agrees(place, attend)
    assert eb.stats().compiled_ops


@pytest.mark.parametrize("backend", ["mmap", "pread"])
def test_safetensors_load_to_the_device(place, backend, tmp_path):
    def load(device):
        path = tmp_path / f"{device}.safetensors"
        saved = {"small": torch.rand(3, 2).bfloat16(), "large": torch.rand(300, 100)}
        save_file({name: t.to(device) for name, t in saved.items()}, path)
        with safe_open(path, "pt", place.index if device == place else device) as file:
            assert file.get_slice("small").get_shape() == [3, 2]
            parts = file.get_tensor("small"), file.get_slice("large")[1:3, 5:]
        return load_file(path, device=str(device), backend=backend), parts

    assert_agrees(place, load)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("padding", [[False, False, True], [True, False, False]])
def test_an_encoder_infers_on_kernels(place, padding, strict):
    @torch.no_grad()
    def infer(device):
        layer, norm = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), nn.LayerNorm(8)
        nn.init.uniform_(norm.bias)
        encoder = nn.TransformerEncoder(layer, 1, norm).eval().to(device)
        x, mask = (
            torch.rand(2, 3, 8).to(device),
            torch.tensor([padding, [False] * 3], device=device),
        )
        return encoder(x, src_key_padding_mask=mask)

    assert_agrees(place, infer)

"""Everyday habits, most of which go round torch's dispatcher."""

import copy
import ctypes
import io
import pickle
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import eagerbackend as eb
from tests.support import assert_no_kernel_was_refused, assert_same, require_torchscript, run_python

HABITS = {}


def habit(function):
    HABITS[function.__name__] = function
    return function


def ramp(*shape):
    return torch.arange(float(np.prod(shape))).view(shape) / 4


def small_net():
    return nn.Sequential(nn.Linear(4, 5), nn.LayerNorm(5), nn.Tanh(), nn.Linear(5, 2))


@habit
def printing(put):
    x = put(ramp(2, 3)) * 2
    leaf, parameter = put(ramp(2)).requires_grad_(), nn.Parameter(put(ramp(2)))
    shown = [
        x,
        x.long(),
        x[0, 1],
        x[:0],
        x.double(),
        put(ramp(50, 50)) + 1,
        leaf,
        leaf * 2,
        parameter,
    ]
    return [*map(repr, shown), f"{x} {x.sum():.2f} {x.sum()}", "%d" % x[1, 1]]  # noqa: UP031


@habit
def python_numbers(put):
    x = put(ramp(5)) * 4
    n = x.long()
    stacked = torch.tensor([x[1], x[2] + 1]), torch.tensor([[n[1]], [n[2] + 1]])
    return [float(x[1]), int(x[2]), complex(x[3]), bool(x[0]), "abcde"[n[3]], 2 in x, *stacked]


@habit
def numpy_shares_memory_both_ways(put):
    x = put(ramp(6)) + 1
    before = x * 2
    array = x.numpy()
    array[0] = 50
    between = x + 1
    array[1] = 60
    x[2:].mul_(3)
    seen = array.tolist()
    del array
    x += 1
    return [before, between, seen, x, np.asarray(x * 1).tolist(), np.sum(x.numpy()).item()]


@habit
def from_numpy_is_never_read_late(put):
    results = []
    for count in (4, 200_000):
        array = np.ones(count, np.float32)
        x = torch.from_numpy(array)
        early = put(torch.ones(count)) + x
        array[:] = 5
        x.mul_(put(torch.tensor(2.0)) + 1)
        results += [early, float(array[-1])]
    return results


@habit
def overlapping_numpy_views(put):
    array = np.arange(40, dtype=np.float32)
    torch.from_numpy(array[20:]).add_(torch.from_numpy(array[:20]))
    torch.from_numpy(array[::2]).mul_(torch.from_numpy(array[1::2]))
    return [array.tolist(), put(ramp(2)) + 1]


@habit
def plain_data_writes_are_not_seen_by_earlier_ops(put):
    with eb.backend(None):
        weight = nn.Parameter(ramp(4))
    y = put(ramp(4)) * weight
    weight.data.zero_()
    return [y, weight.detach().numpy().tolist()]


@habit
def dlpack(put):
    x = put(ramp(4)) + 1
    exported = [np.from_dlpack(x), torch.from_dlpack(x), torch.from_dlpack(torch.to_dlpack(x))]
    x.mul_(2)
    exported[1][0] = -1
    return [x + 0, *(e.tolist() for e in exported)]


@habit
def raw_pointers(put):
    x = put(ramp(4)) + 1
    values = (ctypes.c_float * 4).from_address(x.data_ptr())
    x.mul_(2)
    early = x + 1
    values[0] = 9
    return [list(values), early, x * 1, x[1:].data_ptr() - x.data_ptr()]


@habit
def storages(put):
    x, y, z = put(ramp(6)) + 1, put(ramp(2)), put(ramp(2))
    with eb.backend(None):
        outside, other = torch.empty(0), torch.empty(0)
    outside.set_(x.untyped_storage(), 1, (2,))
    other.set_(w := put(ramp(3)) * 2)
    y.set_(x[3:])
    z.set_(outside)
    x.add_(10)
    w.neg_()
    outside.mul_(2)
    return [x, y, z + 0, outside, other, (put(ramp(3)) + 1).share_memory_().is_shared()]


@habit
def resizing(put):
    x, out = put(ramp(4)) + 1, put(ramp(0))
    view = x[:2]
    x.resize_(3, 100_000)[0, 4:] = 7
    torch.cumsum(x[0, :9], 0, out=out)
    view.mul_(3)
    return [x[0] * 1, out + 1, view, x.resize_(2).resize_as_(view)]


@habit
def python_callables(put):
    x = put(ramp(4)) + 1
    return [x.apply_(lambda v: v * 2) + 1, x.map_(x * 3, max) + 1]


@habit
def copies_keep_views_together(put):
    x = put(ramp(2, 3)) + 1
    x.note = "kept"
    file = io.BytesIO()
    torch.save([x, x[1]], file)
    file.seek(0)
    results = []
    for base, row in (copy.deepcopy([x, x[1]]), torch.load(file)):
        row.add_(100)
        results += [base, base.note]
    shallow = copy.copy(x)
    x.neg_()
    return [*results, shallow, pickle.loads(pickle.dumps(x.t())).stride()]


@habit
def safetensors_round_trip(put):
    blob = safetensors.torch.save({"a": put(ramp(2, 3)) + 1, "b": put(ramp(4)).bfloat16()})
    return [t * 2 for _, t in sorted(safetensors.torch.load(blob).items())]


@habit
def modules_made_before_the_mode(put):
    with eb.backend(None):
        net = small_net()
    twin = copy.deepcopy(net.double().float().to(torch.float64))
    optimizer = torch.optim.Adam(net.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        net(put(ramp(3, 4)).double()).square().sum().backward()
        optimizer.step()
    return [
        *net.parameters(),
        *twin.parameters(),
        net[0].weight.detach().numpy().tolist()[0][0] > 9,
    ]


@habit
def module_casts_and_state(put):
    net = put(small_net())
    state = {name: t.clone() for name, t in net.state_dict().items()}
    net.half().double().load_state_dict(state)
    nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(net.parameters()) * 2, net.parameters()
    )
    return [net(put(ramp(3, 4)).double()), isinstance(net[0].weight, nn.Parameter)]


@habit
def lazy_modules(put):
    layer = nn.LazyLinear(2)
    return [layer(put(ramp(3, 4)) + 1) * 2, type(layer).__name__]


@habit
def user_subclasses(put):
    class Image(torch.Tensor):
        pass

    x = put(ramp(3)).requires_grad_()
    image = (x + 1).as_subclass(Image)
    (image * image).sum().backward()
    return [type(image).__name__, image.tolist(), x.grad]


@habit
def shuffled_loader_with_workers(put):
    data = TensorDataset(put(ramp(8, 2)) + 1, torch.arange(8))
    batches = []
    for workers in (0, 2):
        batches += [
            t * 2 for batch in DataLoader(data, 4, True, num_workers=workers) for t in batch
        ]
    return batches


@habit
def packed_sequences(put):
    results = []
    for kind in (nn.LSTM, nn.GRU, nn.RNN):
        layer, x = put(kind(4, 3, batch_first=True)), put(ramp(3, 5, 4).sin()).requires_grad_()
        packed = rnn.pack_padded_sequence(x, put(torch.tensor([1, 4, 2])) + 1, True, False)
        packed = packed._replace(batch_sizes=packed.batch_sizes + 0)
        y, lengths = rnn.pad_packed_sequence(layer(packed)[0])
        y.sum().backward()
        results += [y, lengths, x.grad, layer(x)[0]]
    return results


@habit
def tensors_as_sizes(put):
    x, n = put(ramp(10)), put(torch.tensor([1, 4])) + 1
    with torch.inference_mode():
        inferred = x.tensor_split(n + 1)
    return [
        *x.tensor_split(n),
        *inferred,
        x[n[0] : n[1]],
        x.view(n[0], -1),
        x[:2].repeat_interleave(n),
    ]


@habit
def generator_state(put):
    state = torch.get_rng_state().clone()
    first = torch.rand(3)
    torch.set_rng_state(state.clone())
    generator = torch.Generator().set_state(copy.deepcopy(state))
    return [put(first) + 0, torch.rand(3), torch.rand(3, generator=generator)]


@habit
def lazy_signs(put):
    z = torch.complex(put(ramp(2, 2)) + 1, put(ramp(2, 2)) * 2 - 1)
    minus = z.conj().imag
    target = put(ramp(2, 2))
    torch._neg_view(target).copy_(minus + 1)
    return [
        z.conj() * z,
        z.mH @ z,
        minus * 1,
        minus.clone(),
        minus.double(),
        minus.tolist(),
        target,
        torch.linalg.pinv(z),
    ]


@habit
def hooks_and_checkpointing(put):
    net, x, seen = put(small_net()), put(ramp(3, 4)).requires_grad_(), []
    net[1].register_forward_hook(lambda module, inputs, output: output * 2)
    net[2].register_full_backward_hook(
        lambda module, to_input, from_output: seen.append(to_input[0])
    )
    x.register_hook(lambda grad: grad * 3)
    for reentrant in (True, False):
        checkpoint(
            lambda x: F.dropout(net(x)), x, use_reentrant=reentrant
        ).square().sum().backward()
    return [x.grad, *seen, net[0].weight.grad]


@habit
def stale_saved_tensors_are_noticed(put):
    outcomes = []
    for write in (torch.Tensor.neg_, lambda t: torch._foreach_add_([t], 1), lambda t: t[0].zero_()):
        y = put(ramp(3)).requires_grad_().exp()
        with torch.no_grad():
            write(y)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()
        outcomes.append(y._version)
    return [*outcomes, y]


@habit
def higher_derivatives(put):
    x = put(ramp(4)).double().requires_grad_()
    (slope,) = torch.autograd.grad(x.sin().softmax(0)[0], x, create_graph=True)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(forward_ad.make_dual(x, x * 2).tanh() * x + 1).tangent
    checked = torch.autograd.gradcheck(lambda x: F.gelu(x) * x.exp(), x)
    return [*torch.autograd.grad(slope.square().sum(), x), tangent, checked]


@habit
def torch_func(put):
    net, x = put(small_net()), put(ramp(3, 4))

    def loss(parameters, row):
        return torch.func.functional_call(net, parameters, row).square().sum()

    per_sample = torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(net.named_parameters()), x)
    hessian = torch.func.hessian(lambda v: v.sin().prod())(x[1])
    return [*per_sample.values(), hessian, torch.func.functionalize(lambda v: v.clone().add_(1))(x)]


@habit
def torch_jit(put):
    require_torchscript()
    net, x = put(small_net()), put(ramp(3, 4))
    with warnings.catch_warnings(action="ignore"):
        scripted, traced, file = torch.jit.script(net), torch.jit.trace(net, x), io.BytesIO()
        with torch.no_grad():
            net[0].weight.mul_(2)
        torch.jit.save(scripted, file)
        file.seek(0)
        loaded = torch.jit.load(file)
    return [module(x + i) for module in (scripted, traced, loaded) for i in range(3)]


@habit
def torch_compile(put):
    torch.compiler.reset()
    net, x = put(small_net()), put(ramp(3, 4)) + 1
    y = torch.compile(net, backend="aot_eager")(x)
    y.sum().backward()
    return [y, net[0].weight.grad, torch.compile(lambda v: v.sin() * 2)(x * 2)]


@habit
def inference_mode(put):
    net, outside = put(small_net()), put(ramp(4, 4))
    with torch.inference_mode():
        y = net(outside.t().contiguous().reshape(2, 2, 4)).to(torch.float64).float()
        outside[0].add_(1)
        parts = [y.flatten().chunk(2)[1].mul_(2), y.is_inference(), outside[1].is_inference()]
    return [y + 1, y[0].is_inference(), outside, *parts]


@habit
def transformer_fast_path(put):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = put(nn.TransformerEncoder(layer, 2)).eval()
    mask = put(torch.tensor([[False, False, True], [False, True, True]]))
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        return [encoder(put(ramp(2, 3, 8)).sin(), src_key_padding_mask=mask)]


@habit
def sparse_and_other_tensors(put):
    values = put(ramp(3)) + 1
    sparse = torch.sparse_coo_tensor(
        put(torch.tensor([[0, 1, 1], [1, 0, 1]])), values, check_invariants=True
    )
    values.mul_(2)
    table = put(nn.Embedding(5, 2, sparse=True))
    table(put(torch.tensor([1, 3]))).sum().backward()
    torch.optim.SGD(table.parameters(), lr=0.5).step()
    meta = torch.ones(2, device="meta") + 1
    return [
        sparse.to_dense() + 1,
        sparse @ put(ramp(2, 2)),
        table.weight,
        meta.is_meta,
        values.to("meta").is_meta,
    ]


@torch.library.custom_op("eagerbackend_tests::triple_and_bump", mutates_args=["counter"])
def triple_and_bump(x: torch.Tensor, counter: torch.Tensor) -> torch.Tensor:
    counter.add_(1)
    return torch.from_numpy(x.numpy() * 3)


@habit
def custom_ops(put):
    counter = put(ramp(2)) + 1
    before = counter * 1
    with torch.profiler.record_function("region"):
        return [triple_and_bump(put(ramp(3)) + 1, counter) + 1, counter * 1, before]


@habit
def torch_defaults(put):
    torch.set_default_dtype(torch.float64)
    try:
        wide = [put(torch.arange(3)) / 2, torch.ones(2)]
    finally:
        torch.set_default_dtype(torch.float32)
    legacy = torch.Tensor([1, 2]) + torch.FloatTensor(2).fill_(1) + put(ramp(2)).new([3, 4])
    return [
        *wide,
        put(torch.arange(3)) / 2,
        legacy,
        legacy.type(),
        torch.as_tensor(legacy) is legacy,
    ]


@habit
def composite_ops_that_read_an_operand(put):
    x, scales = put(ramp(3)) + 1, put(ramp(2)) + 2
    results = torch._foreach_addcmul([x, x], [x, x], [x, x], scales)
    torch._foreach_addcdiv_(results, [x, x], [x, x], scales * 2)
    return [*results, x.ldexp(x.long() + 1), (x * 2).ldexp_(x.int()), x.ldexp(x)]


_ON_META = ["it leaves for another device", "it is not an aten op"]  # torch's own shape checks
REFUSALS = {
    "composite_ops_that_read_an_operand": ["there is no rule for a whole exponent"],
    "custom_ops": ["it is not an aten op"],
    "higher_derivatives": _ON_META,
    "lazy_signs": ["an operand is lazily negated", "there is no kernel for complex numbers"],
    "overlapping_numpy_views": ["its target overlaps another operand"],
    "sparse_and_other_tensors": ["an operand is not a dense CPU tensor", *_ON_META],
    "torch_func": _ON_META,
}


@pytest.mark.parametrize("name", HABITS)
def test_habit(name, put):
    with eb.backend(None):
        expected = HABITS[name](lambda x: x)
    torch.manual_seed(0)
    actual = HABITS[name](put)
    for ours, theirs in zip(actual, expected, strict=True):
        if isinstance(theirs, torch.Tensor):
            assert_same(ours, theirs)
        else:
            assert ours == theirs
    assert eb.stats().compiled_ops > 0
    assert_no_kernel_was_refused(*REFUSALS.get(name, ()))


def test_saved_files_load_without_the_package(tmp_path, device):
    with eb.backend(device):
        net = small_net()
        torch.save({"net": net, "pending": ramp(3) * 4, "state": net.state_dict()}, tmp_path / "a")
    code = f"""if True:
        import sys, torch
        sys.modules["eagerbackend"] = None
        saved = torch.load({str(tmp_path / "a")!r}, weights_only=False)
        print(saved["pending"].tolist(), type(saved["net"][0].weight).__name__)
    """
    assert run_python("-c", code).stdout == "[0.0, 1.0, 2.0] Parameter\n"

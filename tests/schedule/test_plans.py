"""Which kernels a program is planned as, on each target."""

import pytest
import torch
import torch.nn.functional as F

import eagerbackend as eb
from tests import resident_models
from tests.planning import GPUS, kernels_of, on_each_gpu, on_each_target, stand_in

pytestmark = pytest.mark.quick


def chain(a, b, k=0.3):
    return ((a + b) * (a - b) * k + a).relu().tanh() * b


def adam(p, g, m, v):
    m.lerp_(g, 0.1)
    v.mul_(0.999).addcmul_(g, g, value=0.001)
    return p.addcdiv_(m, (v.sqrt() / 0.03).add_(1e-8), value=-0.01), m, v


# Each with the number of its operands, and of the results that it stores.
ONE_KERNEL = {
    "chain": (chain, 2, 1),
    "adam": (adam, 4, 3),
    "reshapes": (lambda x: ((x + 1).view(4, 8, 64) * 2).flatten(1).exp(), 1, 1),
    "broadcast": (lambda x, y: (x + y[0]) * y[:, :1], 2, 1),
    "casts": (lambda x: (x.half() * 2).float() + (x > 0.5), 1, 1),
    "dead result": (lambda x: [x.exp(), x + 1][1], 1, 1),
    "sum of squares": (lambda x, y: (x - y).square().sum(1), 2, 1),
    "scaled softmax": (lambda x, y: (x * 0.1 + y).softmax(1) * 2, 2, 1),
    "rms norm": (lambda x, w: x * (x.square().mean(1, keepdim=True) + 1e-6).rsqrt() * w[0], 2, 1),
    "epilogue": (lambda x, w: F.gelu(F.linear(x, w, w[0, :32])), 2, 1),
}


@on_each_target
@pytest.mark.parametrize("name", ONE_KERNEL)
def test_it_is_one_kernel_that_stores_no_temporary(name, target):
    program, operands, results = ONE_KERNEL[name]
    (kernel,) = kernels_of(program, *torch.rand(operands, 32, 64), target=target)
    assert len(kernel.stores) == results


@on_each_target
def test_unfused_is_a_kernel_for_each_op(target):
    with eb.configure(fuse=False):
        assert len(kernels_of(lambda x: x.exp().sin().neg(), torch.rand(9), target=target)) == 3


@on_each_target
def test_sizes_offsets_and_scalars_are_no_part_of_a_kernel(target):
    def loop(a, b):
        for rows in range(2, 30):
            result = chain(a[rows : 2 * rows], b[:rows], rows / 7)
            eb.synchronize()
        return result

    assert len(kernels_of(loop, *torch.rand(2, 60, 33), target=target)) == 1


@on_each_target
def test_the_layers_of_a_model_share_their_kernels(target):
    def layers(x, *weights):
        for weight in weights:
            x = x + F.gelu(F.linear(F.layer_norm(x, [64]), weight))
        return x

    x, weights = torch.rand(32, 64), torch.rand(9, 64, 64) / 64
    few, many = (kernels_of(layers, x, *weights[:count], target=target) for count in (3, 9))
    assert set(few) == set(many) and len(few) < 6


@on_each_target
def test_no_kernel_has_more_buffers_than_its_target_binds(target):
    kernels = kernels_of(lambda *xs: sum(xs), *torch.rand(100, 5), target=target)
    most = stand_in(target).target.most_buffers
    assert 8 < max(len(kernel.buffers) for kernel in kernels) <= most


@on_each_target
def test_a_write_that_overlaps_what_it_reads_is_a_kernel_of_its_own(target):
    kernels = kernels_of(lambda x: x[1:].copy_(x[:-1] * 2), torch.rand(50), target=target)
    assert len(kernels) == 2


@on_each_target
def test_attention_is_one_kernel(target):
    qkv = torch.rand(3, 2, 4, 64, 32)
    (kernel,) = kernels_of(F.scaled_dot_product_attention, *qkv, target=target)
    assert kernel.contraction.op == "attention"


@on_each_gpu
@pytest.mark.parametrize(
    ("count", "start", "lanes"), [(1 << 16, 0, 4), (1 << 16, 1, 1), (64, 0, 1)]
)
def test_large_aligned_launches_take_vectors(count, start, lanes, target):
    def update(x):
        return x[start : start + count].mul_(2)

    (kernel,) = kernels_of(update, torch.rand(count + 4), target=target)
    assert kernel.lanes == lanes


@pytest.mark.parametrize("target", [*GPUS, "sm_70"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_only_halves_go_to_matrix_units_and_only_where_there_are_some(dtype, target):
    factors = torch.randint(-2, 3, (2, 128, 128)).to(dtype)
    forms = {kernel.matrix_form for kernel in kernels_of(torch.mm, *factors, target=target)}
    assert forms == ({"", "copied"} if target == "sm_80" and dtype != torch.float32 else {""})


@on_each_target
@pytest.mark.parametrize("name", resident_models.MODELS)
def test_training_needs_no_fallback_and_stops_needing_kernels(name, target):
    build, device = resident_models.MODELS[name], stand_in(target)
    device.collected.clear()
    losses = resident_models.train(build, device)
    assert losses == pytest.approx(resident_models.train(build), rel=1e-4)
    early = set(device.collected)
    resident_models.train(build, device, steps=5)
    assert early and set(device.collected) == early

"""Masks pick and put by kernels: on a GPU always, and on the CPU if many elements are true."""

import pytest
import torch

import eagerbackend as eb
from eagerbackend._core import options
from tests.codegen.test_contractions import whole
from tests.planning import kernels_of, on_each_gpu
from tests.support import assert_identical, check_kernel

SHAPE = 3, 1501


def update(x, y, mask):
    x[mask] += y[mask] * 2
    return x, y.t()[mask.t()]


@pytest.mark.parametrize("share", [0.0, 1e-3, 0.3, 1.0])
def test_a_masked_update(gpu, share):
    mask = torch.rand(SHAPE) < share
    check_kernel(update, whole(*SHAPE), whole(*SHAPE), mask, device=gpu, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
@pytest.mark.parametrize("shape", [(3, 30_011), (32, 4096), (1, 4096 * 20 + 1)])
def test_dense_masks_on_the_cpu(dtype, shape):
    def program(x, y, mask):
        x[mask] = y[mask].flip(0)
        return x, y.t()[mask.t()], x[mask | True]

    x, y = (torch.randn(2, *shape) * 99).relu().to(dtype)
    check_kernel(program, x, y, torch.rand(shape) < 0.6, rtol=0, atol=0)
    assert not eb.stats().library_calls


@pytest.mark.parametrize("fast_path", [True, False])
def test_the_cpu_chooses_at_each_call(fast_path):
    x, y = whole(2, 100_000)
    ours = eb.Tensor(x), eb.Tensor(y)
    for turn, share in enumerate([0.5, 0.01, 0.7, 0.0, 0.9]):
        mask = torch.rand(len(x)) < share
        eb.reset_stats()
        with eb.configure(fast_path=fast_path and options.current.fast_path):
            assert_identical(update(*ours, eb.Tensor(mask) & True), update(x, y, mask))
        assert bool(eb.stats().library_calls) == (share < 0.1) and not eb.stats().fallback_ops
        assert turn < 2 or not eb.stats().compiles


def test_a_dense_mask_with_plain_operands_and_gradients():
    def program(x, y, mask):
        x[mask] = y[mask] * 2
        with pytest.raises(RuntimeError, match="shape mismatch"):
            x[mask] = y[mask][1:]
        leaf = y.clone().requires_grad_()
        return x, torch.autograd.grad(leaf[mask].square().sum(), leaf)

    operands = *whole(2, 100_000), whole(100_000) >= 0
    expected = program(*(t.clone() for t in operands))
    for plain in range(3):
        mixed = (t.clone() if i == plain else eb.Tensor(t) for i, t in enumerate(operands))
        eb.reset_stats()
        assert_identical(program(*mixed), expected)
        natively = {*eb.stats().library_calls, *eb.stats().fallback_ops}
        assert plain == 1 or "aten.index.Tensor" not in natively


def test_gradients(gpu):
    def gradients(x, y, mask):
        x, y = x.requires_grad_(), y.requires_grad_()
        total = sum(part.square().sum() for part in update(x.clone(), y, mask))
        return torch.autograd.grad(total, (x, y))

    operands = whole(*SHAPE), whole(*SHAPE), whole(*SHAPE) > 0
    ours = gradients(*(eb.Tensor(x, gpu) for x in operands))
    assert_identical(ours, gradients(*operands))
    assert eb.stats().compiled_ops and "aten.index.Tensor" not in eb.stats().fallback_ops


def by_rows(x, y, mask):
    rows = mask[:, 0]
    z = x.clone()
    z[rows] = y[rows] * 2
    return z, x[rows]


def by_inner_dimensions(x, y, mask):
    z = x.permute(2, 0, 1) * 1
    z[:, mask] = y[mask].t()
    z[:, mask[:, 0]] += y[0, :, 0]
    z[..., mask[0]] = 7
    return z, y[:, mask[0]]


def with_other_indices(x, y, mask):
    rows = mask[:, 0]
    columns = (x[rows, 0, 0] > 0).long()
    z = x.clone()
    z[rows, columns] = y[rows, columns]
    return z, x[rows, :, columns]


def accumulating(x, y, mask):
    return (x.index_put((mask,), y[mask], accumulate=True),)


def selecting_and_scattering(x, y, mask):
    mask = mask[..., None]
    picked = y.masked_select(mask)
    return picked, x.masked_scatter(mask, picked * 2), x.masked_scatter(mask, y)


FORMS = [by_rows, by_inner_dimensions, with_other_indices, accumulating, selecting_and_scattering]


def with_gradients(form):
    def program(x, y, mask):
        results = form(x.requires_grad_(), y.requires_grad_(), mask)
        return results, torch.autograd.grad(sum(t.square().sum() for t in results), (x, y))

    return program


@pytest.mark.parametrize("share", [0.0, 0.4, 1.0])
@pytest.mark.parametrize("form", FORMS)
def test_other_forms_with_their_gradients(gpu, form, share):
    operands = *whole(2, 301, 7, 5), torch.rand(301, 7) < share
    check_kernel(with_gradients(form), *operands, device=gpu, rtol=0, atol=0)


@pytest.mark.quick
@on_each_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_has_kernels(target, form, dtype):
    operands = *whole(2, 301, 7, 5).to(dtype), torch.rand(301, 7) < 0.4
    assert kernels_of(with_gradients(form), *operands, target=target)


def test_only_a_count_is_read(gpu):
    x, mask = eb.Tensor(whole(20_000, 16), gpu) + 1, eb.Tensor(whole(20_000), gpu) > 0
    eb.synchronize()
    eb.reset_stats()
    x[mask] = x[mask] * 2
    assert eb.stats().flush_reasons == {"read": 2} and eb.stats().bytes_to_host == 16


def test_bad_calls_get_torchs_errors(gpu):
    x, mask = (eb.Tensor(t, gpu) for t in (whole(*SHAPE), whole(*SHAPE) > 0))
    with pytest.raises(RuntimeError, match="shape mismatch"):
        x[mask] = x[mask][1:]
    with pytest.raises(RuntimeError, match="single memory location"):
        x[mask] = x.view(-1)[: int(mask.sum())]
    with pytest.raises(IndexError, match="shape of the mask"):
        x[mask[0]]
    with pytest.raises(RuntimeError, match="Number of elements of source"):
        x.masked_scatter(mask, x[0, :9])
    with pytest.raises(RuntimeError, match="expected BoolTensor"):
        x.masked_select(mask.int())


@pytest.mark.parametrize("share", [0.0, 0.01, 0.5])
def test_masks_that_the_cpu_leaves_to_torch(share):
    """The matcher finds their true elements, from its second call on."""

    def program(x, mask):
        rows = mask.flatten(1)[0]
        x[mask] *= 2
        x[:, mask[0]] = x[:, mask[0]].flip(0)
        x.index_put_((mask,), x[mask], accumulate=True)
        with pytest.raises(IndexError, match="shape of the mask"):
            x[rows]
        return x, x.flatten(1, 2)[1][rows], x[..., 0][mask], x[mask.mT.contiguous().mT]

    for _ in range(2):
        operands = whole(2, 67, 71, 3), torch.rand(2, 67, 71) < share
        assert_identical(program(*map(eb.Tensor, operands)), program(*operands))
        assert not eb.stats().fallback_ops

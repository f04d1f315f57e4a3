"""Products that read narrow weights as they lie. The values are small whole numbers, so that every
order of a sum gives the same result."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import eagerbackend as eb
from eagerbackend._devices import targets
from tests.planning import kernels_of, on_each_target
from tests.support import (
    BYTE_TYPES,
    SETTINGS,
    assert_identical,
    check_kernel,
    plain,
    run_python,
    watching_launches,
)

pytestmark = pytest.mark.skipif(not targets.host().has_tiles, reason="torch computes them")
GROUP = 32


def whole(*shape, dtype=torch.float32):
    return torch.randint(-2, 3, shape).to(dtype)


def any_bytes(*shape, dtype=torch.int8):
    return torch.randint(0, 256, shape).to(dtype)


def by_groups(w, scales, zeros):
    grouped = w.unflatten(1, (-1, GROUP)).to(scales.dtype)
    return ((grouped - zeros[..., None]) * scales[..., None]).flatten(1)


def groups(n, k, dtype=torch.float32):
    return whole(n, k // GROUP, dtype=dtype), whole(n, k // GROUP, dtype=torch.int8)


def stacked(packed):
    return torch.stack([packed & 15, packed >> 4], -1).flatten(1)


def assigned(packed):
    w = packed.new_empty(len(packed), 2 * packed.shape[1], dtype=torch.int8)
    w[:, ::2], w[:, 1::2] = packed >> 4, packed & 15
    return w


def words(w, shifts, scales):
    """Eight nibbles of the depth to a word, as GPTQ has them."""
    nibbles = (w[:, None] >> shifts[:, None]) & 15
    return (nibbles.view(len(scales), GROUP, -1) * scales[:, None]).flatten(0, 1)


# For each, a weight of n rows by k as `linear` takes it, and the operands that it is made from.
FORMATS = {
    "bytes": (lambda w: w.float(), lambda n, k: [any_bytes(n, k)]),
    "float16": (lambda w: w.float(), lambda n, k: [whole(n, k, dtype=torch.float16)]),
    "bfloat16": (lambda w: w.float(), lambda n, k: [whole(n, k, dtype=torch.bfloat16)]),
    "by channel": (
        lambda w, scale: (w.float() - 128) * scale,
        lambda n, k: [any_bytes(n, k, dtype=torch.uint8), whole(n, 1)],
    ),
    "in place": (
        lambda w, scale: w.float().sub_(3).mul_(scale),
        lambda n, k: [any_bytes(n, k), whole(n, 1)],
    ),
    "depth first": (
        lambda w, scale: (w * scale).t(),
        lambda n, k: [any_bytes(k, n), whole(n)],
    ),
    "by group": (by_groups, lambda n, k: [any_bytes(n, k), *groups(n, k)]),
    "stacked nibbles": (
        lambda w, *rest: by_groups(stacked(w), *rest),
        lambda n, k: [any_bytes(n, k // 2, dtype=torch.uint8), *groups(n, k)],
    ),
    "assigned nibbles": (
        lambda w: assigned(w).float(),
        lambda n, k: [any_bytes(n, k // 2, dtype=torch.uint8)],
    ),
    "joined nibbles": (
        lambda w, *rest: by_groups(torch.cat([w >> 4, w & 15], 1), *rest),
        lambda n, k: [any_bytes(n, k // 2, dtype=torch.uint8), *groups(n, k)],
    ),
    "nibbles of two rows": (
        lambda w: torch.cat([w >> 4, w & 15]).float(),
        lambda n, k: [any_bytes(n // 2, k, dtype=torch.uint8)],
    ),
    "words": (
        lambda *operands: words(*operands).t(),
        lambda n, k: [
            any_bytes(k // 8, 4 * n).view(torch.int32),
            torch.arange(0, 32, 4, dtype=torch.int32),
            whole(k // GROUP, n),
        ],
    ),
}


def layer(name):
    return lambda x, *operands: F.linear(x, FORMATS[name][0](*operands)).relu()


def launched(function, *operands, device="cpu"):
    """The kernels, which have given torch's result."""
    kernels = []
    eb.reset_stats()
    with watching_launches(lambda kernel, _: kernels.append(kernel)):
        check_kernel(function, *operands, device=device, rtol=0, atol=0)
    assert not eb.stats().library_calls and eb.stats().launches == len(kernels)
    return kernels


def decodes(kernels, weight):
    """Whether only sums read the weight, and never an elementwise kernel."""
    readers = [one for one in kernels if weight in one.buffers]
    return readers and all(any(one.reduced) for one in readers)


def kind_of(weight):
    return {"torch.int8": "i8", "torch.uint8": "u8", "torch.int32": "i32"}.get(
        str(weight.dtype), "bf16" if weight.dtype == torch.bfloat16 else "f16"
    )


def check_format(name, rows, columns, depth, device="cpu"):
    weight, *rest = FORMATS[name][1](columns, depth)
    rest = [t.float() if t.dtype == torch.int8 else t for t in rest]
    kernels = launched(layer(name), whole(rows, depth), weight, *rest, device=device)
    assert decodes(kernels, kind_of(weight))


@pytest.mark.quick
@on_each_target
@pytest.mark.every_case
@pytest.mark.parametrize("name", FORMATS)
def test_no_float_copy_is_planned(name, target):
    for rows in 1, 5, 40:
        weight, *rest = FORMATS[name][1](48, 128)
        rest = [t.float() if t.dtype == torch.int8 else t for t in rest]
        kernels = kernels_of(layer(name), whole(rows, 128), weight, *rest, target=target)
        assert decodes(kernels, kind_of(weight))


@pytest.mark.every_case
@pytest.mark.parametrize("name", FORMATS)
def test_each_format(name):
    for rows, columns, depth in (1, 38, 1152), (13, 202, 192), (101, 70, 320):
        check_format(name, rows, columns, depth)


@pytest.mark.parametrize("name", ["by channel", "stacked nibbles", "words"])
def test_on_a_gpu(name, gpu):
    for rows in 3, 37:
        check_format(name, rows, 70, 192, gpu)


def test_bytes_to_bfloat16_on_a_gpu(gpu):
    """Its matrix units, if it has any, get the decoded halves."""
    x, w = whole(70, 96, dtype=torch.bfloat16), whole(72, 96, dtype=torch.int8)
    assert decodes(launched(lambda x, w: F.linear(x, w.bfloat16() * 2), x, w, device=gpu), "i8")


@settings(SETTINGS)
@given(
    st.sampled_from(["by channel", "depth first"]),
    st.sampled_from([2, 4, 7, 9, 16, 97]),
    st.sampled_from([16, 17, 31, 65, 193]),
    st.sampled_from([2, 15, 17, 64, 65, 257, 1030, 2100]),
)
def test_at_the_edges_of_tiles(name, rows, columns, depth):
    check_format(name, rows, columns, depth)


def test_a_sum_too_long_to_be_written_out():
    check_format("by group", 13, 20, 20_000)


def test_the_weight_may_be_the_first_factor():
    def times(x, w, *rest):
        return by_groups(w, *rest) @ x

    for x in whole(192), whole(192, 5), whole(5, 192).t():
        operands = any_bytes(130, 192), whole(130, 6), whole(130, 6)
        assert decodes(launched(times, x, *operands), "i8")


def test_layers_on_one_input_share_a_kernel():
    def gated(x, a, b, scale):
        return F.linear(x, a.float() * scale).relu() + F.linear(x, b.float() * scale)

    assert (
        len(launched(gated, whole(1, 96), any_bytes(40, 96), any_bytes(40, 96), whole(40, 1))) == 1
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_weight_is_rounded_as_it_would_have_been_stored(dtype):
    """Each row of the input picks one element of the weight."""

    def picked(x, w, scales, zeros):
        return F.linear(x, by_groups(w, scales, zeros)), F.linear(x, w.to(dtype))

    for rows in 3, 20:
        x = torch.eye(512, dtype=dtype)[torch.randperm(512)[:rows]]
        scales, zeros = torch.randn(2, 30, 16).to(dtype)
        check_kernel(picked, x, any_bytes(30, 512), scales, zeros, rtol=0, atol=0)


def test_nan_and_infinity_stay_in_their_rows_and_columns():
    for rows in 1, 13, 101:
        x, scale = whole(rows, 77), whole(35, 1)
        x[-1, 70], scale[34], scale[3] = math.inf, math.nan, math.inf
        launched(layer("by channel"), x, any_bytes(35, 77, dtype=torch.uint8), scale)


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w.add_(1),
        lambda w: w.data.copy_(w.flip(0)),
        lambda w: w.numpy().fill(3),
    ],
)
def test_a_weight_that_changes_between_calls(change, device):
    def twice(x, w):
        before = F.linear(x, w.float())
        change(w)
        return before, F.linear(x, w.float())

    check_kernel(twice, whole(2, 64), any_bytes(32, 64), device=device, rtol=0, atol=0)


def test_a_weight_that_changes_before_its_product(device):
    def late(x, w, scale):
        decoded = w.float() * scale
        w.zero_(), scale.add_(1)
        return F.linear(x, decoded), w, scale

    launched(late, whole(2, 64), any_bytes(32, 64), whole(32, 1), device=device)


def test_a_decoded_weight_that_is_kept_or_changed(device):
    def kept(x, w):
        decoded = w.float() * 2
        return F.linear(x, decoded), decoded

    def changed(x, w):
        decoded = w.float()
        decoded[3, 8:24] = 5
        return F.linear(x, decoded)

    def sliced(x, w):
        return F.linear(x[:, :48], (w.float() * 2)[5:, 16:])

    for function in kept, changed, sliced:
        launched(function, whole(2, 64), any_bytes(32, 64), device=device)


def test_gradients_pass_through_a_decoded_weight():
    def slope(x, w):
        y = F.linear(x.requires_grad_(), w.float() * 2)
        return torch.autograd.grad(y.sum(), x)[0]

    launched(slope, whole(3, 64), any_bytes(32, 64))


def test_a_gpus_head_start_leaves_a_weight_with_its_product(gpu):
    def chain(x, w):
        for _ in range(40):
            x = F.linear(x, stacked(w).float() - 8).sign()
        return x

    operands = whole(32, 64), any_bytes(64, 32, dtype=torch.uint8)
    assert decodes(launched(chain, *operands, device=gpu), "u8")
    assert eb.stats().flush_reasons["head start"]


def check_bytes(rows, depth, columns, dtype):
    """Extremes make a saturating instruction wrong."""
    a, b = any_bytes(rows, depth, dtype=dtype), any_bytes(columns, depth)
    a[0], b[0], b[-1] = 255 if dtype == torch.uint8 else -128, -128, 127
    eb.reset_stats()
    with eb.configure(strict=True):
        actual = plain(torch._int_mm(eb.Tensor(a), eb.Tensor(b).t()) + 1)
    assert_identical(actual, a.int() @ b.int().t() + 1)
    assert eb.stats().launches and not eb.stats().library_calls


BYTE_SIZES = [(1, 64, 7), (5, 77, 1), (6, 129, 101), (64, 4200, 13)]


@pytest.mark.every_case
@pytest.mark.parametrize("dtype", BYTE_TYPES)
def test_products_of_bytes_are_exact(dtype):
    for sizes in BYTE_SIZES:
        check_bytes(*sizes, dtype)


def test_long_sums_of_bfloat16():
    for rows, depth in (1, 64), (3, 95), (5, 2100), (130, 515):
        a, b = (whole(n, depth, dtype=torch.bfloat16) for n in (rows, 37))
        a[0, -1], b[5, -2] = math.inf, math.nan
        check_kernel(F.linear, a, b, rtol=0, atol=0)


@pytest.mark.every_case
@pytest.mark.parametrize("level", ["x86-64-v3", pytest.param("x86-64-v4", marks=pytest.mark.long)])
def test_processors_without_dot_products(level):
    target = targets.named()[level]
    if not {"avx2", *(one for one in target.features if "512" in one)} <= {
        *targets.host().features
    }:
        pytest.skip("this processor lacks its instructions")
    run_python(code=f"""
        from eagerbackend._devices import targets
        from tests.codegen.test_narrow_weights import BYTE_SIZES, check_bytes, check_format

        target = targets.named()["{level}"]
        targets.host = lambda: target
        for dtype in {BYTE_TYPES}:
            for sizes in BYTE_SIZES[2:]:
                check_bytes(*sizes, dtype)
        for name in ("stacked nibbles", "words") if target.vector_bytes == 32 else ():
            for rows in 2, 13, 101:
                check_format(name, rows, 70, 192)
    """)  # fmt: skip

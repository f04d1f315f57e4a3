"""The CPU's convolutions: over shapes, layouts and special values, and in fusion.

Set PROPERTY_EXAMPLES for a long run with fresh seeds.
"""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

import eagerbackend as eb
from eagerbackend._devices import targets
from tests.codegen.test_contractions import as_kernels, gradients, whole
from tests.support import SETTINGS, assert_identical, check_kernel, watching_launches

pytestmark = pytest.mark.skipif(not targets.host().has_tiles, reason="torch computes them")

LAYOUTS = {
    "first": lambda x: x,
    "last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "last, inside": lambda x: F.pad(x.movedim(1, -1), (2, 3, 1, 1), value=math.nan)[
        ..., 1:-1, 2:-3
    ].movedim(-1, 1),
    "every other": lambda x: torch.stack([x, x + math.nan], -1)[..., 0],
    "repeated": lambda x: x[..., :1].expand(x.shape),
}
LAYOUT = st.sampled_from(["first", "last", *LAYOUTS])
# Groups, and the input and output channels of each.
CHANNELS = [
    (1, 1, 1), (1, 1, 7), (1, 3, 16), (1, 17, 1), (1, 16, 16), (1, 19, 70), (1, 40, 130),
    (1, 300, 33), (5, 1, 1), (70, 1, 1), (9, 2, 2), (5, 4, 4), (11, 8, 8), (2, 5, 12), (3, 16, 66),
]  # fmt: skip
FEW = st.sampled_from([1, 2, 3, 17])
FORMS = [F.conv1d, F.conv2d, F.conv3d], [F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d]


@st.composite
def convolutions(draw):
    rank, is_transposed = draw(st.sampled_from([1, 2, 2, 2, 3])), draw(st.booleans())
    groups, inputs, outputs = draw(st.sampled_from(CHANNELS) | st.tuples(FEW, FEW, FEW))

    def each(*values):
        return [draw(st.sampled_from(values)) for _ in range(rank)]

    if draw(st.booleans()):
        taps, options = [draw(st.sampled_from([1, 3, 3]))] * rank, {"padding": each(0, 1, 1)}
    else:
        taps = each(1, 2, 3, 4, 7 if rank < 3 else 2)
        options = {"padding": each(0, 0, 1, 3), "stride": each(1, 2, 3), "dilation": each(1, 1, 2)}
        if is_transposed:
            options["output_padding"] = [draw(st.integers(0, s - 1)) for s in options["stride"]]
    sides = each(*[(1, 9, 150), (1, 2, 7, 14, 19), (1, 4, 7)][rank - 1])
    torch.manual_seed(draw(st.integers(0, 99)))
    x = whole(draw(st.sampled_from([1, 3])), groups * inputs, *sides)
    # Whether torch multiplies a factor by padding depends on the kernel that its library picks.
    most = 0 if is_transposed and any(options["padding"]) else 2
    for special in draw(st.lists(st.sampled_from([math.nan, math.inf, -math.inf]), max_size=most)):
        x.view(-1)[draw(st.integers(0, x.numel() - 1))] = special
    rows, depth = (inputs, outputs) if is_transposed else (outputs, inputs)
    weight, bias = whole(groups * rows, depth, *taps), whole(groups * outputs)
    operands = LAYOUTS[draw(LAYOUT)](x), LAYOUTS[draw(LAYOUT)](weight), bias
    return FORMS[is_transposed][rank - 1], operands, options | {"groups": groups}


@SETTINGS
@given(convolutions())
def test_convolutions_and_their_gradients(case):
    function, operands, options = case
    run = gradients(lambda *tensors: function(*tensors, **options))
    try:
        expected = run(*(t.detach() for t in operands))
    except RuntimeError:  # the window is larger than the image
        expected = None
    assume(expected and expected[0].numel())
    assert_identical(as_kernels(run, *operands), expected)


@pytest.mark.parametrize("channels", list(itertools.product([1, 17], repeat=3)), ids=str)
def test_any_count_of_channels_may_be_one(channels):
    groups, inputs, outputs = channels
    run = gradients(lambda x, weight: F.conv2d(x, weight, None, (1, 3), 1, groups=groups))
    operands = whole(2, groups * inputs, 4, 8), whole(groups * outputs, inputs, 2, 3)
    assert_identical(as_kernels(run, *operands), run(*operands))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_other_types(dtype):
    if dtype is torch.float16 and "avx512_fp16" in targets.host().features:
        pytest.skip("torch has instructions for it")
    run = gradients(lambda x, weight, bias: F.conv2d(x, weight, bias, (1, 2), 1))
    operands = [whole(*shape, dtype=dtype) for shape in ((2, 5, 6, 7), (19, 5, 3, 3), (19,))]
    assert_identical(as_kernels(run, *operands), run(*operands))


def forms_of(function, *operands):
    """Those of the kernels that compute it as native torch does."""
    found = []
    with watching_launches(lambda kernel, _: found.append(kernel.contraction)):
        check_kernel(function, *operands)
    return [node and node.attr.form for node in found]


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize(
    ("groups", "channels", "side"), [(1, 16, 16), (1, 5, 7), (20, 1, 9), (3, 8, 9)]
)
def test_an_infinite_weight_leaves_out_the_padding(layout, groups, channels, side):
    x = LAYOUTS[layout](whole(2, groups * channels, side, side).abs() + 1)
    weight = whole(groups * channels, channels, 3, 3)
    weight[3, 0, 0, 0] = weight[4, -1, 2, 1] = math.inf
    y = as_kernels(lambda x, weight: F.conv2d(x, weight, padding=1, groups=groups), x, weight)
    # Whether torch's library multiplies the padding depends on the processor.
    expected = F.conv2d(x, weight.nan_to_num(posinf=0), padding=1, groups=groups)
    expected[:, 3, 1:, 1:] = expected[:, 4, :-1] = math.inf
    assert_identical(y, expected)


def test_an_infinite_weight_meets_the_padding_of_a_small_image():
    x, weight = whole(1, 5, 7, 7).abs() + 1, whole(6, 5, 3, 3)
    weight[3, 0, 0, 0] = math.inf
    expected = F.conv2d(x, weight, padding=1)
    assert expected.isnan().any()
    assert_identical(as_kernels(lambda *both: F.conv2d(*both, padding=1), x, weight), expected)


def test_winograd_keeps_the_default_tolerance():
    x, weight = torch.randn(2, 70, 15, 17), torch.randn(40, 70, 3, 3) / 25
    assert "winograd" in forms_of(lambda *both: F.conv2d(*both, padding=1), x, weight)


@pytest.mark.parametrize("taps", [[4], [0, 2, 4, 6, 8]])
def test_a_large_pixel_does_not_blur_its_neighbours(taps):
    """Winograd's sums would mix it into those of the taps whose weight is zero."""
    x, weight = torch.rand(1, 16, 20, 20), torch.zeros(16, 16, 3, 3)
    x[0, :, 9, 9], weight.flatten(2)[..., taps] = 1e9, torch.eye(16)[..., None]
    check_kernel(lambda *both: F.conv2d(*both, padding=1), x, weight)


def test_large_images_are_as_accurate_as_torch_s():
    x, weight = torch.randn(1, 64, 20, 20) * 1e4, torch.randn(64, 64, 3, 3)
    check_kernel(F.conv2d, x, torch.nn.init.dirac_(weight.clone()))
    exact = F.conv2d(x.double(), weight.double())
    ours, native = (y - exact for y in (as_kernels(F.conv2d, x, weight), F.conv2d(x, weight)))
    assert ours.norm() <= 2 * native.norm()


def test_a_weight_gradient_over_many_pixels_keeps_its_small_terms():
    x, slope = torch.full((4, 6, 200, 200), 0.7), torch.full((4, 5, 198, 198), 0.3)
    found = as_kernels(
        lambda *both: torch.nn.grad.conv2d_weight(both[0], (5, 6, 3, 3), both[1]), x, slope
    )
    torch.testing.assert_close(found, torch.full_like(found, 0.21 * 4 * 198**2), rtol=1e-5, atol=0)


@pytest.mark.parametrize("layout", ["first", "last"])
def test_norm_activation_residual_and_padding_are_epilogues(layout):
    def block(x, wide, deep, dense, *statistics):
        x = F.relu6(F.batch_norm(F.conv2d(x, wide, padding=1), *statistics))
        x = F.conv2d(F.pad(x, (0, 1, 0, 1)), deep, stride=2, groups=64)
        x = F.silu(F.batch_norm(x, *statistics))
        return (F.conv2d(x, dense) + x).relu().mean((2, 3))

    x = LAYOUTS[layout](torch.randn(2, 5, 28, 28))
    weights = (
        torch.randn(64, 5, 3, 3) / 7,
        torch.randn(64, 1, 3, 3) / 3,
        torch.randn(64, 64, 1, 1) / 8,
    )
    forms = forms_of(block, x, *weights, *torch.rand(4, 64) + 0.5)
    # The others pack three weights, fill two borders, take the mean, and may turn the input round.
    assert forms.count("direct") == 3 and len(forms) <= 3 + 6 + (layout == "first")
    assert not eb.stats().library_calls

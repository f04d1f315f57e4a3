"""The zoo on devices named `cuda`. `test_zoo` runs these in a process of their own, since
registering changes torch for good."""

import os

import pytest
import torch
import torch.nn.functional as F

import eagerbackend as eb
from tests.ops.test_transformer_layers import PADDING, encoder
from tests.planning import stand_in
from tests.programs import zoo
from tests.support import assert_same

REAL, PLANNED, HOST = "cuda:0", "cuda:1", "cuda:2"
# To compile all of them takes many minutes.
COMPILED = zoo.MAIN + zoo.OTHERS if os.environ.get("WHOLE_ZOO") else [zoo.mixtral, zoo.wav2vec2]


@pytest.fixture(scope="module", autouse=True)
def devices():
    eb.register_torch_devices(["vulkan", stand_in("vulkan"), "cpu:1"], name="cuda")


def planned(build, dtype=torch.float32):
    def move(x):
        is_whole = isinstance(x, torch.Tensor) and not x.is_floating_point()
        return x.to(PLANNED) if is_whole else x.to(PLANNED, dtype)

    return zoo.built(build, move)


def check_step(*arguments):
    """`strict` lets torch draw random numbers."""
    with eb.configure(strict=True):
        loss, gradients = zoo.step(*arguments)
    assert loss.isfinite() and gradients
    assert set(eb.stats().fallback_reasons.values()) <= {"a bundle is being recorded"}


@pytest.mark.parametrize("build", zoo.MAIN + zoo.OTHERS)
def test_it_needs_no_fallback(build):
    check_step(*planned(build))


@pytest.mark.parametrize("build", [zoo.mixtral, zoo.wav2vec2, zoo.deformable_detr])
def test_autocast_needs_no_fallback(build):
    check_step(*planned(build), torch.autocast("cuda")(zoo.loss_of))


@pytest.mark.parametrize("build", [zoo.mixtral, zoo.graph_network])
def test_bfloat16_needs_no_fallback(build):
    check_step(*planned(build, torch.bfloat16))


def test_checkpointing_needs_no_fallback():
    model, inputs = planned(zoo.llama)
    model.activation_checkpointing_enable()
    check_step(model, inputs)


@pytest.mark.parametrize("build", COMPILED)
def test_it_agrees(build):
    expected = zoo.step(*zoo.built(build, lambda x: x, draws=False))
    model, inputs = zoo.built(build, lambda x: x.to(REAL), draws=False)
    with eb.configure(strict=True):
        assert_same(zoo.step(model, inputs), expected, **zoo.TOLERANCES)
    assert eb.stats().compiled_ops and not eb.stats().fallback_ops


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.softmax(1, dtype=torch.float32) + x.log_softmax(2, dtype=torch.float32),
        lambda x: F.interpolate(x, 3, mode="bicubic", antialias=True),
        lambda x: F.avg_pool3d(x, 2),
    ],
)
def test_what_only_cuda_takes_in_half_agrees(function):
    def run(x):
        y = function(x.requires_grad_())
        return y.half(), torch.autograd.grad(y, x, y.detach().sign())[0].half()

    x = torch.randn(2, 3, 5, 7).half()
    with eb.configure(strict=True):
        assert_same(run(x.to(REAL)), run(x.float()))


@pytest.mark.parametrize("settings", [(7, 2, 90), (), (3, 5, 5)])
def test_a_histogram_of_integers_agrees(settings):
    x = torch.randint(-5, 100, (999,), dtype=torch.int32)
    with eb.configure(strict=True):
        assert_same(x.to(REAL).histc(*settings), x.double().histc(*settings).int())


@pytest.mark.parametrize("place", [REAL, HOST])
@torch.inference_mode()
def test_a_padded_encoder_agrees(place):
    model, x = encoder().eval(), torch.randn(3, 5, 8)
    expected = model(x, None, PADDING)
    actual = model.to(place)(x.to(place), None, PADDING.to(place))
    assert type(actual) is eb.Tensor and actual.device == torch.device(place)
    assert_same(actual, expected)
    assert place == HOST or (eb.stats().compiled_ops and not eb.stats().fallback_ops)


def test_a_skipped_step_agrees_and_reads_one_number():
    def train(place):
        weights = [torch.ones(n, device=place, requires_grad=True) for n in (3, 5)]
        optimizer = torch.optim.AdamW(weights, fused=True)
        scaler = torch.amp.GradScaler(torch.device(place).type)
        for size in 1.0, torch.inf, 2.0:
            eb.reset_stats()
            optimizer.zero_grad()
            scaler.scale(sum(x.square().sum() for x in weights) * size).backward()
            scaler.step(optimizer)
            scaler.update()
        assert eb.stats().bytes_to_host <= 4 and not eb.stats().fallback_ops
        return weights, scaler.get_scale()

    assert_same(train(REAL), train("cpu"))

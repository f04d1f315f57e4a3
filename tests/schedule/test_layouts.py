"""Images that lie with their channels last for as long as no tensor sees them."""

import pytest
import torch
import torch.nn.functional as F

import eagerbackend as eb
from eagerbackend._devices import targets
from eagerbackend._runtime import flush, loading, turning
from tests.codegen.test_contractions import whole
from tests.support import assert_identical, check_kernel, memory_left, plain

pytestmark = pytest.mark.skipif(not targets.host().has_tiles, reason="torch computes them")


def changed_in_place(y):
    y[:, 3:9, 1:].mul_(2)
    y.view(-1)[5:900:7] = 1
    return y.add_(y.flatten(1).amax(1).view(-1, 1, 1, 1))


BETWEEN = {
    "slices": lambda y: torch.cat([y[:, 8:, 1:, ::2], y[:, :8, :-1, 1::2]], 1),
    "one image and one channel": lambda y: y[1] * y[:, 5:6],
    "flattened pixels": lambda y: y.flatten(2).transpose(1, 2).mul(2).mT.reshape(y.shape),
    "pixels across rows": lambda y: y.flatten(2)[..., 3:59].unflatten(2, (7, 8)) + 1,
    "all flattened": lambda y: y + y.flatten(1).flip(1).view(y.shape),
    "batch and channels together": lambda y: y.flatten(0, 1).neg().view(y.shape) + y,
    "groups": lambda y: y.unflatten(1, (4, 4)).transpose(1, 2).reshape(y.shape),
    "windows": lambda y: y.unfold(2, 3, 2).sum(-1),
    "bits": lambda y: (y.view(torch.int32) ^ -(2**31)).view(torch.float32),
    "bytes": lambda y: y + y.view(torch.uint8)[..., 3::4],
    "as strided": lambda y: y.as_strided(y.shape, (700, 50, 7, 2), 11) + y,
    "in place": changed_in_place,
    "pooling": lambda y: F.interpolate(F.max_pool2d(y, 3, 2, 1), scale_factor=2.0),
    "indices": lambda y: F.max_pool2d(y, 2, return_indices=True)[1].float(),
    "library call": lambda y: y.sort(1).values + y,
    "mask": lambda y: torch.where(y > 0, y, y.flip(3)),
}


def between_convolutions(middle):
    def run(x, first, second):
        return F.conv2d(middle(F.conv2d(x, first, padding=1).relu()), second, padding=1)

    return run


def operands(side=8):
    return whole(2, 3, side, 10), whole(16, 3, 3, 3), whole(16, 16, 3, 3)


@pytest.fixture
def turned(monkeypatch):
    """The turned cells of the programs that are made."""
    found, program_for = [], flush.program_for

    def watched(*arguments):
        program = program_for(*arguments)
        found.extend(cell for task in program for cell in task.turned)
        return program

    monkeypatch.setattr(flush, "program_for", watched)
    return found


@pytest.mark.parametrize("name", BETWEEN)
def test_any_view_sees_torch_s_order(name, turned):
    for side in (8, 9):  # with the same program
        check_kernel(between_convolutions(BETWEEN[name]), *operands(side), rtol=0, atol=0)
    assert turned


def test_what_a_tensor_sees_is_not_turned():
    def run(x, first, second):
        y = F.conv2d(x, first, padding=1)
        return y, y[:, 2].relu(), F.conv2d(y.relu(), second)

    check_kernel(run, *operands(), rtol=0, atol=0)


def test_a_training_step(turned):
    def step(x, *weights):
        y = between_convolutions(lambda y: F.avg_pool2d(y, 2))(
            x, *map(torch.Tensor.requires_grad_, weights)
        )
        return torch.autograd.grad(y.relu().sum(), weights)

    check_kernel(step, *operands(), rtol=0, atol=0)
    assert len(set(turned)) > 4


@pytest.mark.parametrize("absent", range(3))
def test_a_task_without_its_kernels_runs_natively(absent, monkeypatch, turned):
    load, after = loading.load, [torch.abs, torch.neg, torch.sign][absent]  # for plans of its own

    def run(x, first, second):
        y = after(F.conv2d(x, first, padding=1))
        return after(F.conv2d(y.add_(after(F.conv2d(y, second, padding=1))), second))

    def all_but_one(device, plans, *, wait):
        others = [plan for plan in plans if plan is not plans[absent]]
        return load(device, others, wait=wait) | {plans[absent]: "it is absent"}

    monkeypatch.setattr(loading, "load", all_but_one)
    given = operands()
    assert_identical(run(*map(eb.Tensor, given)), run(*given))
    assert "it is absent" in eb.stats().fallback_reasons.values() and turned


def test_a_run_that_is_cut_short_leaves_torch_s_order(monkeypatch):
    """Memory runs short in the middle of a known program, and the rest is queued again."""

    def run(x, first, second):
        y = F.conv2d(F.conv2d(x, first, padding=1).relu(), second, padding=1)
        return F.conv2d(y, second.repeat(64, 1, 1, 1), padding=1)[:, :4].amax(0)

    given, restored, turn = operands(40), [], turning.turn
    ours, expected = [*map(eb.Tensor, given)], run(*given)
    assert_identical(run(*ours), expected)
    monkeypatch.setattr(turning, "turn", lambda *a, **k: (restored.append(a[1]), turn(*a, **k)))
    result = run(*ours)
    with memory_left("cpu", 1 << 20), monkeypatch.context() as patch:
        patch.setattr(flush, "prepare", lambda *_: None)
        flush.flush(eb._runtime.storage.cell_of(result).writer, "synchronize")
    assert any(restored)
    assert_identical(plain(result), expected)

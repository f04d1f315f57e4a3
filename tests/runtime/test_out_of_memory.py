"""A step that does not fit in memory raises in time, and takes no existing data with it."""

import io

import pytest
import torch
import torch.nn.functional as F

import eagerbackend as eb
from eagerbackend._runtime import loading, natively, room
from tests.support import assert_same, require_device, run_python

HUGE = 1 << 21  # its square is 16 TiB of float32


def by_product(z):
    return (z @ z.T).square().mean()


def by_broadcasting(z):
    """The differences are kept for the backward pass, and no contraction comes before that."""
    return (z[:, :1] - z[:, 0]).tanh().square().mean()


class ByHand:
    def __init__(self, parameters):
        self.parameters, self.state = list(parameters), {}

    @torch.no_grad()
    def step(self):
        for p in self.parameters:
            p.mul_(0.9).sub_(p.grad, alpha=0.1)

    def zero_grad(self):
        for p in self.parameters:
            p.grad = None


OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, 0.1, weight_decay=0.5),
    "by hand": ByHand,
}


def train(device, loss_of, optimizer, batches, *, by_grad=False):
    """Nothing is read, and gradients are cleared only by a step that succeeds."""
    torch.manual_seed(0)
    with eb.backend(device):
        net, skipped, total = torch.nn.Linear(2, 2), [], torch.zeros(())
        optimizer = OPTIMIZERS[optimizer](net.parameters())
        for step, rows in enumerate(batches):
            try:
                loss = loss_of(net(torch.arange(rows * 2).view(rows, 2) / rows))
                if by_grad:
                    net.weight.grad, net.bias.grad = torch.autograd.grad(loss, [*net.parameters()])
                else:
                    loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                total += loss.detach()
            except RuntimeError:
                skipped.append(step)
        torch.save(net.state_dict(), io.BytesIO())
        return skipped, total, net.weight, list(optimizer.state.values())


@pytest.mark.parametrize("fast_path", [False, True])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_batch_that_is_too_large_is_skipped(device, optimizer, fast_path):
    batches = HUGE, 4, HUGE, 4
    with eb.configure(fast_path=fast_path):
        actual = train(device, by_product, optimizer, batches)
    assert_same(actual, train(None, by_product, optimizer, batches))
    assert actual[0] == [0, 2] and eb.stats().compiled_ops


@pytest.mark.parametrize("by_grad", [False, True])
def test_a_lost_gradient_is_not_added_to(by_grad, monkeypatch):
    """No failure is foreseen, as when another program has the memory."""
    monkeypatch.setattr(room, "is_enough", lambda device, nbytes: True)
    batches = HUGE, 4, HUGE, 4
    with eb.configure(fast_path=False):
        actual = train("cpu", by_product, "adamw", batches, by_grad=by_grad)
    assert_same(actual, train(None, by_product, "adamw", batches, by_grad=by_grad))
    assert eb.stats().compiled_ops


def test_a_failure_in_the_backward_pass_keeps_the_gradients_so_far():
    def gradient(device):
        with eb.backend(device):
            w = torch.ones(1, 2, requires_grad=True)
            by_broadcasting(w * torch.arange(4.0)[:, None]).backward()
            with pytest.raises(RuntimeError, match="memory"):
                by_broadcasting(w.expand(HUGE, 2) * 2).backward()
            return w.grad

    assert_same(gradient("cpu"), gradient(None))
    assert eb.stats().compiled_ops


def test_a_contraction_that_cannot_fit_raises_at_its_call():
    x = eb.Tensor(torch.ones(1, 2)).expand(HUGE, 2) + 1
    for _ in range(3):  # the C++ module knows the call from the second on
        with pytest.raises(torch.OutOfMemoryError, match=r"aten\.mm"):
            x @ x.T
    assert x[-1].tolist() == [2, 2]


def test_a_write_in_place_raises_before_it_builds_on_what_cannot_fit():
    total, x = eb.Tensor(torch.ones(4)), eb.Tensor(torch.ones(1)).expand(HUGE, HUGE)
    for _ in range(3):
        total += 1
        huge = x + 1
        with pytest.raises(torch.OutOfMemoryError, match=r"aten\.add"):
            total += huge[0, :4]
    assert total.tolist() == [4] * 4


def test_a_temporary_that_is_fused_away_need_not_fit(strict, monkeypatch):
    monkeypatch.setattr((cpu := eb.parallel.get_device("cpu")).state, "credit", 0)
    monkeypatch.setattr(cpu, "has_room", lambda nbytes: nbytes < 1 << 20)
    x, total = eb.Tensor(torch.ones(2048)), eb.Tensor(torch.zeros(()))
    eb.reset_peak_memory()
    before = eb.memory_info().allocated
    total += (x[:, None] * x).sum()
    assert total.item() == 2048**2 and eb.memory_info().peak - before < 1 << 20
    assert room.REASON in eb.stats().flush_reasons


def test_a_write_that_could_not_run_raises_once_and_leaves_the_old_values(device, monkeypatch):
    def failing(device, op, cells):
        if op.recipe.name == "aten.exp.default":
            raise torch.OutOfMemoryError("no memory")
        run(device, op, cells)

    x, kept = eb.Tensor(torch.zeros(4), device), eb.Tensor(torch.ones(4), device)
    run = natively.run
    with monkeypatch.context() as patch, eb.configure(fast_path=False):
        patch.setattr(loading, "load", lambda device, plans, wait: dict.fromkeys(plans, "absent"))
        patch.setattr(natively, "run", failing)
        bystander, later = x + 5, kept.add_(x.add_(1).exp().abs().abs()) * 2
        assert x.tolist() == [1] * 4
    with pytest.raises(torch.OutOfMemoryError, match=r"aten\.exp"):
        kept + 1
    assert (kept.tolist(), bystander.tolist()) == ([1] * 4, [5] * 4)
    with pytest.raises(torch.OutOfMemoryError, match=r"aten\.exp"):
        F.relu(later)
    assert later.zero_().add(1).tolist() == [1] * 4


@pytest.mark.parametrize("name", ["vulkan", "iree"])
def test_a_full_card(name):
    """It has 24 MiB, half of which another program takes after two steps."""
    require_device("vulkan")
    code = f"""
        import copy
        card, size = eb.parallel.get_device("vulkan"), 24 << 20
        card._capacity = card.stream.arena.limit = size

        def train(put, batches):
            torch.manual_seed(0)
            net = put(torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(16))))
            optimizer, skipped = torch.optim.SGD(net.parameters(), 0.01, momentum=0.9), []
            for step, rows in enumerate(batches):
                card.stream.arena.limit, best = size // (1 + (step >= 2)), copy.deepcopy(net)
                try:
                    net(put(torch.ones(rows, 8))).square().mean().backward()
                    optimizer.step()
                    optimizer.zero_grad()
                except torch.OutOfMemoryError:
                    skipped.append(step)
            return skipped, [eb.to_torch(p.cpu()) for p in (*net.parameters(), *best.parameters())]

        eb.register_torch_devices(["vulkan"])
        put = (lambda x: x.to("iree")) if {name == "iree"} else (lambda x: eb.to(x, "vulkan"))
        skipped, actual = train(put, [4, 1 << 16, 1 << 15, 4, 1 << 16])
        expected = train(lambda x: x, [4, 4])[1]
        torch.testing.assert_close(actual, expected[:32] * 2)
        print(skipped, eb.stats().compiled_ops > 0)
    """
    assert run_python(code=code).stdout == "[1, 2, 4] True\n"


@pytest.mark.parametrize("fast_path", [0, 1])
def test_under_a_limit_many_results_that_each_fit(fast_path):
    code = """
        import resource
        from benchmarks.fresh import resident
        eb.set_backend("cpu")
        net = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(12)))
        optimizer = torch.optim.SGD(net.parameters(), 0.01, momentum=0.9)

        def step(rows):
            try:
                optimizer.zero_grad()
                net(torch.ones(rows, 8)).sum().backward()
                optimizer.step()
            except RuntimeError:
                return "skipped"
            return "done"

        step(1 << 15), step(1 << 15), eb.empty_cache()
        before = net[0].weight.tolist()
        assert eb.stats().compiled_ops and "aten.mm.default" not in eb.stats().fallback_ops
        resource.setrlimit(resource.RLIMIT_AS, (resident("VmSize") + (500 << 20), -1))
        print(step(1 << 22), net[0].weight.tolist() == before)
        print(step(1 << 15), net[0].weight.tolist() == before)
    """
    done = run_python(code=code, EAGERBACKEND_FAST_PATH=fast_path)
    assert done.stdout == "skipped True\ndone False\n"

"""Programs that repeat a step on a GPU, and are compared with native torch."""

import torch
from torch import nn

import eagerbackend as eb
from eagerbackend._runtime import storage

WARM_UP, STEPS = 5, 9


def _train(device, count, keeps_losses):
    """The losses, and for each step its launches and how much `count` grew."""
    torch.manual_seed(0)
    layers = [one for _ in range(6) for one in (nn.Linear(24, 24), nn.LayerNorm(24), nn.Tanh())]
    model, batches = nn.Sequential(*layers), torch.randn(STEPS, 2, 20, 24)
    model = eb.to(model, device) if device else model
    optimizer, losses, counts = torch.optim.AdamW(model.parameters(), foreach=True), [], []
    for number, batch in enumerate(batches):
        x, y = eb.to(batch, device) if device else batch
        eb.reset_stats()
        before = count()
        optimizer.param_groups[0]["lr"] = 0.01 / (1 + number)
        (loss := (model(x) - y).square().mean()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        eb.synchronize()
        losses.append(loss.detach() if keeps_losses else loss.item())
        counts.append((eb.stats().launches, count() - before))
    return list(map(float, losses)), counts


def check_training(device, count, keeps_losses=False):
    """Its scalars change at each step. Gives the counts of the steps after the warm-up."""
    expected, _ = _train(None, count, keeps_losses)
    with eb.configure(strict=True):
        losses, counts = _train(device, count, keeps_losses)
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)
    assert all(launches > 50 for launches, _ in counts), counts
    return counts[WARM_UP:]


def check_steps_in_flight(device, steps, places=1):
    """Nothing waits between the steps, and none may see another's scalars or uploads. They work
    on each of so many `places` in turn, so that as many batches differ."""

    def run(put, start):
        states, turn = [put(torch.zeros(8, 8)) for _ in range(places)], put(torch.eye(8).roll(1, 0))
        for step in range(steps):
            x = states[step % places]
            x.copy_(x @ turn + step % 97 + put(torch.arange(8.0) * (step % 5)))
            start(x)
        return torch.stack([eb.to_torch(x) for x in states])

    with eb.configure(strict=True):
        ours = run(lambda x: eb.Tensor(x, device), lambda x: storage.compute(x, "read"))
    assert torch.equal(ours, run(lambda x: x, lambda x: None))


def check_overwriting(device):
    """Only the late read of `x` keeps the write from going first."""

    def run(put):
        generator = torch.Generator().manual_seed(0)
        x, y = (put(torch.randint(3, (20, 20), generator=generator).float()) for _ in "xy")
        for step in range(6):
            product = y @ y @ y @ x
            x.copy_(y + step)
            eb.synchronize()
            yield product.tolist(), x.tolist()

    with eb.configure(strict=True):
        assert list(run(lambda x: eb.Tensor(x, device))) == list(run(lambda x: x))

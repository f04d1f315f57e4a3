"""More programs in the form of `workloads`, chosen to cover other idioms, slow ones included."""

import torch
import torch.nn.functional as F
from torch import nn


def work_game_of_life():
    """Five generations on a million cells of one byte each, with `roll`."""
    torch.manual_seed(0)
    board = (torch.rand(1024, 1024) > 0.6).to(torch.uint8)
    shifts = [(i, j) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j]

    def step():
        nonlocal board
        for _ in range(5):
            neighbours = sum(board.roll(shift, (0, 1)) for shift in shifts)
            board = ((neighbours == 3) | ((board == 1) & (neighbours == 2))).to(torch.uint8)
        return [board, board.sum()]

    return step


def work_reaction_diffusion():
    """Ten Gray-Scott steps of two coupled 512 x 512 fields on a torus."""
    torch.manual_seed(0)
    u, v = torch.rand(512, 512), 0.2 * torch.rand(512, 512)

    def laplacian(z):
        return z.roll(1, 0) + z.roll(-1, 0) + z.roll(1, 1) + z.roll(-1, 1) - 4 * z

    def step():
        nonlocal u, v
        for _ in range(10):
            reaction = u * v * v
            u = u + 0.16 * laplacian(u) - reaction + 0.035 * (1 - u)
            v = v + 0.08 * laplacian(v) + reaction - 0.095 * v
        return [u, v]

    return step


def work_conjugate_gradients():
    """Twelve iterations on a 500 x 500 Poisson problem, with `pad` and a test on each."""
    torch.manual_seed(0)
    load = torch.rand(500, 500, dtype=torch.float64)

    def poisson(v):
        wide = F.pad(v, (1, 1, 1, 1))
        return 4 * v - wide[2:, 1:-1] - wide[:-2, 1:-1] - wide[1:-1, 2:] - wide[1:-1, :-2]

    def step():
        x, residual, direction = torch.zeros_like(load), load.clone(), load.clone()
        error = (residual * residual).sum()
        for _ in range(12):
            pushed = poisson(direction)
            length = error / (direction * pushed).sum()
            x += length * direction
            residual -= length * pushed
            before, error = error, (residual * residual).sum()
            if error.sqrt() < 1e-9:
                break
            direction = residual + error / before * direction
        return [x]

    return step


def work_n_body():
    """One step of a thousand bodies, over all pairs."""
    torch.manual_seed(0)
    position, velocity, mass = torch.randn(1000, 3), torch.zeros(1000, 3), torch.rand(1000) / 1000

    def step():
        gap = position[None] - position[:, None]
        pull = mass * ((gap * gap).sum(-1) + 0.01).rsqrt() ** 3
        velocity.add_((gap * pull[..., None]).sum(1), alpha=0.01)
        position.add_(velocity, alpha=0.01)
        return [position.clone()]

    return step


def work_lorenz_ensemble():
    """Five Runge-Kutta steps of 100,000 trajectories, with `unbind` and `stack`."""
    torch.manual_seed(0)
    state, h = torch.randn(100_000, 3), 0.002

    def slope(point):
        x, y, z = point.unbind(1)
        return torch.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], 1)

    def step():
        nonlocal state
        for _ in range(5):
            a = slope(state)
            b = slope(state + h / 2 * a)
            c = slope(state + h / 2 * b)
            state = state + h / 6 * (a + 2 * b + 2 * c + slope(state + h * c))
        return [state]

    return step


def work_bouncing_particles():
    """Five steps of 300,000 particles. Masks pick a different number of them each time."""
    torch.manual_seed(0)
    position, velocity = torch.rand(300_000, 2), torch.randn(300_000, 2)

    def step():
        for _ in range(5):
            velocity[:, 1] -= 0.098
            position.add_(0.01 * velocity)
            velocity[(position < 0) | (position > 1)] *= -0.9
            position.clamp_(0, 1)
        return [(0.5 * velocity.square().sum(1)).mean()]

    return step


def work_julia_set():
    """Fifteen iterations on complex numbers."""
    axis = torch.linspace(-1.5, 1.5, 400, dtype=torch.float64)

    def step():
        z, counts = torch.complex(*torch.meshgrid(axis, axis, indexing="xy")), torch.zeros(400, 400)
        for _ in range(15):
            inside = z.abs() < 2
            z = torch.where(inside, z * z + (-0.8 + 0.156j), z)
            counts += inside
        return [counts]

    return step


def _trainer(model, optimizer, x, y):
    def step():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x).flatten(0, -2), y)
        loss.backward()
        optimizer.step()
        return [loss.detach()]

    return step


def work_cnn_train():
    """One minibatch of a small convolutional network with batch norm, and SGD."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10),
    )  # fmt: skip
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    return _trainer(model, optimizer, torch.randn(32, 3, 32, 32), torch.randint(10, (32,)))


def work_transformer_train():
    """One minibatch of a narrow two-layer transformer, with AdamW."""
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(128, 4, 512, 0.0, "gelu", batch_first=True) for _ in "12"]
    model = nn.Sequential(nn.Embedding(500, 128), *layers, nn.Linear(128, 500))
    optimizer = torch.optim.AdamW(model.parameters())
    return _trainer(model, optimizer, torch.randint(500, (8, 64)), torch.randint(500, (512,)))

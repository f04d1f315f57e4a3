"""Two models that have to train on a GPU without a single fallback."""

import torch
import torch.nn.functional as F
from torch import nn

import eagerbackend as eb


def cnn():
    net = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(8, 16, 3, stride=2), nn.BatchNorm2d(16), nn.ReLU(),
        nn.Flatten(), nn.Linear(144, 10),
    )  # fmt: skip
    return net, torch.randn(8, 3, 16, 16), torch.randint(10, (8,))


def transformer(dropout=0.0):
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout, batch_first=True)
    net = nn.Sequential(nn.Embedding(50, 32), layer, nn.Linear(32, 50), nn.Flatten(0, 1))
    return net, torch.randint(50, (4, 12)), torch.randint(50, (48,))


MODELS = {"cnn": cnn, "transformer": transformer}


def train(build, device=None, steps=3):
    """The losses of a few AdamW steps, under `strict`. The statistics cover just those."""
    torch.manual_seed(0)
    with eb.backend(None):
        net, inputs, labels = build()
    if device:
        net, inputs, labels = (eb.to(x, device) for x in (net, inputs, labels))
    optimizer, losses = torch.optim.AdamW(net.parameters(), lr=1e-2), []
    eb.reset_stats()
    with eb.backend(device), eb.configure(strict=True):
        for _ in range(steps):
            optimizer.zero_grad()
            loss = F.cross_entropy(net(inputs), labels)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        eb.synchronize()
    return losses

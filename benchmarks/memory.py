"""Resident memory against native torch's, each in a fresh process with the stock allocator."""

import gc
import itertools
import random

import torch
import torch.nn.functional as F
from torch import nn

import eagerbackend as eb
from benchmarks import fresh
from benchmarks.measure import check


def both_ways(function, device, *arguments):
    """`function` returns its figures, and under "values" what it computed."""
    native, ours = (fresh.call(function, where, *arguments) for where in (None, device))
    if ours.pop("compiles", 0):  # compiling takes memory once, and is not what is measured
        ours = fresh.call(function, device, *arguments)
    check(ours.pop("values"), native.pop("values"), 1e-3)
    return {"native": native, "ours": ours}


def settled():
    eb.synchronize()
    gc.collect()
    return fresh.resident()


def train(device, steps):
    eb.set_backend(device)
    torch.manual_seed(0)
    layers = [
        nn.TransformerEncoderLayer(256, 4, 1024, 0.0, "gelu", batch_first=True) for _ in range(4)
    ]
    model = nn.Sequential(nn.Embedding(2000, 256), *layers, nn.Linear(256, 2000))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    before, losses = settled(), []
    for length in random.Random(0).sample(range(32, 257), steps):
        tokens = torch.randint(2000, (8, length))
        loss = F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    eb.synchronize()
    growth = fresh.resident("VmHWM") - before
    return {"bytes": growth, "values": losses, "compiles": eb.stats().compiles}


def training(device, steps=30):
    """How far the peak rises above the built model, with a new length at each step."""
    return both_ways(train, device, steps)


def hold_tensors(device, count):
    eb.set_backend(device)
    x, live = torch.arange(4.0), []

    def compute(count):
        for _ in range(count // 50):
            live.extend([x + i for i in range(50)])
            eb.synchronize()
        return settled()

    before = compute(5000)  # caches and pools reach their size
    growth = compute(count) - before
    return {"bytes": growth / count, "values": [t.tolist() for t in live[::997]]}


def tensors(device, count=100_000):
    """Bytes for each live tensor of four computed elements."""
    return both_ways(hold_tensors, device, count)


def visit_shapes(device, count, stages=10):
    eb.set_backend(device)
    torch.manual_seed(0)
    side = int(count**0.5) + 3
    shapes = random.Random(0).sample(list(itertools.product(range(2, side), repeat=2)), count)
    levels, values = {}, []
    for seen, shape in enumerate(shapes, 1):
        y = (torch.rand(shape) * 2 - 0.5).relu()
        total = (y - y.mean(1, keepdim=True)).amax().item()
        if seen % 100 == 0:
            values.append(total)
        if seen % (count // stages) == 0:
            levels[seen] = settled()
    return {"levels": levels, "values": values}


def shapes(device, count=20_000):
    """The resident size at each tenth of a run in which no shape comes twice."""
    return both_ways(visit_shapes, device, count)

"""Train with torch's own DistributedDataParallel on backend tensors.

    torchrun --standalone --nproc-per-node 2 examples/distributed.py [device]

The first process then trains alone on native torch, on the whole batch, and compares the weights.
"""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import eagerbackend as eb


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))


def train(model, inputs, labels):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(5):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return model


def main(device="cpu"):
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(1)
    inputs, labels = torch.randn(16 * size, 16), torch.randint(4, (16 * size,))

    model = DistributedDataParallel(eb.to(new_model(), device))
    train(model, inputs.chunk(size)[rank], labels.chunk(size)[rank])

    if rank == 0:
        alone = train(new_model(), inputs, labels)
        pairs = zip(model.parameters(), alone.parameters(), strict=True)
        gap = max((eb.to_torch(ours) - native).abs().max().item() for ours, native in pairs)
        place = eb.device_of(next(model.parameters()))
        print(f"{size} processes on {place}, {eb.stats().launches} launches in this one")
        print(f"largest difference from one native process: {gap:.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])

"""An ordinary training script for an NVIDIA card. It learns whether a noisy picture has a bar
that lies or one that stands. On any other GPU:

    eagerbackend run --as-cuda examples/cuda_script.py
"""

import torch
import torch.nn.functional as F
from torch import nn


def pictures(count):
    labels = torch.randint(2, (count,), device="cuda")
    row = F.one_hot(torch.randint(12, (count,), device="cuda"), 12).view(count, 1, 12, 1)
    bars = torch.where(labels.view(count, 1, 1, 1) == 0, row, row.mT)
    return bars + 0.3 * torch.randn(count, 1, 12, 12, device="cuda"), labels


torch.manual_seed(0)
print("Training on", torch.cuda.get_device_name())
features = nn.Conv2d(1, 8, 5), nn.ReLU(), nn.MaxPool2d(8), nn.Flatten()
model = nn.Sequential(*features, nn.Dropout(0.1), nn.Linear(8, 2)).cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
scaler = torch.amp.GradScaler("cuda")

for step in range(60):
    x, labels = pictures(64)
    with torch.autocast("cuda", torch.float16):
        loss = F.cross_entropy(model(x), labels)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

with torch.no_grad():
    x, labels = pictures(500)
    accuracy = (model.eval()(x).argmax(1) == labels).float().mean()
print(f"{accuracy.item():.1%} of new pictures are right, on {x.device}")
print(f"{torch.cuda.max_memory_allocated() / 2**20:.1f} MiB were in use at most")

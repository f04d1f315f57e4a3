"""Lightning and Fabric, as people use them on an NVIDIA card."""

import functools

import lightning
import torch
from common import ON_GPU, main, watching
from torch import nn


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))

    def forward(self, x):
        return nn.functional.mse_loss(self.net(x), x[:, :1])

    def training_step(self, x):
        return self(x)

    def validation_step(self, x):
        self.log("loss", self(x))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def hardware(precision, accelerator="gpu"):
    """The CPU's float32 is the reference for half precision."""
    return {"accelerator": accelerator, "devices": 1, "precision": precision} if ON_GPU else {}


def fit(folder, seen, **settings):
    model, loader = Regression(), torch.utils.data.DataLoader(torch.randn(16, 8), 8)
    quiet = {"default_root_dir": folder, "logger": False, "enable_progress_bar": False}
    checkpoint, losses = None, []
    for epochs in (1, 2):
        trainer = lightning.Trainer(max_epochs=epochs, **quiet, **hardware(**settings))
        with watching(model, seen):
            trainer.fit(model, loader, loader, ckpt_path=checkpoint)
        checkpoint = trainer.checkpoint_callback.best_model_path
        losses.append(trainer.callback_metrics["loss"].item())
    return losses


def fabric(folder, seen):
    fabric, model, losses = lightning.Fabric(**hardware("bf16-mixed")), Regression(), []
    model, optimizer = fabric.setup(model, model.configure_optimizers())
    with watching(model, seen):
        for x in fabric.setup_dataloaders(torch.utils.data.DataLoader(torch.randn(24, 8), 8)):
            fabric.backward(loss := model(x))
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    return losses


CASES = {
    "lightning": functools.partial(fit, precision="32-true", accelerator="auto"),
    "lightning_fp16": functools.partial(fit, precision="16-mixed"),
    "fabric_bf16": fabric,
}

if __name__ == "__main__":
    main(CASES)

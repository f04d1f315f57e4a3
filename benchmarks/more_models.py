"""Other kinds of model, in the form of `models`. They are built from a seed, and not loaded."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.models import unchanged


def work_translate(prepare=unchanged):
    """Eight tokens from an encoder-decoder of T5-small's width, for four sentences."""
    from transformers import T5Config, T5ForConditionalGeneration

    torch.manual_seed(0)
    config = T5Config(vocab_size=8000, num_layers=3, decoder_start_token_id=0)
    model, tokens = prepare(T5ForConditionalGeneration(config).eval()), torch.randint(8000, (4, 40))
    options = {"min_new_tokens": 8, "max_new_tokens": 8, "return_dict_in_generate": True}
    return lambda: model.generate(tokens, output_logits=True, **options).logits[-1]


def work_speech(prepare=unchanged):
    """Encode ten seconds of spectrogram with an encoder of Whisper-tiny's size."""
    from transformers import WhisperConfig, WhisperModel

    torch.manual_seed(0)
    config = WhisperConfig(max_source_positions=500, decoder_layers=1)
    encoder, features = prepare(WhisperModel(config).encoder.eval()), torch.randn(1, 80, 1000)
    return torch.no_grad()(lambda: encoder(features).last_hidden_state)


def work_mobile_net(prepare=unchanged):
    """Features of two 224 x 224 images from MobileNetV2."""
    from transformers import MobileNetV2Config, MobileNetV2Model

    torch.manual_seed(0)
    model = prepare(MobileNetV2Model(MobileNetV2Config(initializer_range=0.1)).eval())
    images = torch.randn(2, 3, 224, 224)
    return torch.no_grad()(lambda: model(images).pooler_output)


def work_unet_train(prepare=unchanged):
    """One Adam step of a two-level U-Net with group norm, on four 64 x 64 images."""
    torch.manual_seed(0)

    def block(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.GroupNorm(8, outputs), nn.SiLU())

    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.down = nn.ModuleList([block(3, 32), block(32, 64), block(64, 64)])
            self.up, self.head = nn.ModuleList([block(128, 32), block(64, 32)]), nn.Conv2d(32, 3, 1)

        def forward(self, x):
            skips = [self.down[0](x)]
            for layer in self.down[1:]:
                skips.append(layer(F.max_pool2d(skips[-1], 2)))
            x = skips.pop()
            for layer in self.up:
                x = layer(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
            return self.head(x)

    model, images = prepare(UNet()), torch.randn(4, 3, 64, 64)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)

    def step():
        optimizer.zero_grad()
        (loss := F.mse_loss(model(images), images)).backward()
        optimizer.step()
        return loss.detach()

    return step


def work_poisson_train(prepare=unchanged):
    """One step of a network that solves Poisson's equation at 2,048 points: second derivatives."""
    torch.manual_seed(0)
    hidden = [layer for _ in range(3) for layer in (nn.Linear(64, 64), nn.Tanh())]
    model = prepare(nn.Sequential(nn.Linear(2, 64), nn.Tanh(), *hidden, nn.Linear(64, 1)))
    optimizer, points = torch.optim.Adam(model.parameters()), torch.rand(2048, 2).requires_grad_()

    def slope(y):
        return torch.autograd.grad(y.sum(), points, create_graph=True)[0]

    def step():
        first = slope(model(points))
        laplacian = slope(first[:, 0])[:, 0] + slope(first[:, 1])[:, 1]
        optimizer.zero_grad()
        (loss := (laplacian + points.sin().prod(1)).square().mean()).backward()
        optimizer.step()
        return loss.detach()

    return step

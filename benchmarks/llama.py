"""A Llama in plain torch, so that its ops do not change with the version of a model library."""

import torch
import torch.nn.functional as F
from torch import nn


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(
            x.dtype
        )


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


class Block(nn.Module):
    """Two heads of queries share each head of keys and values."""

    def __init__(self, width, channels):
        super().__init__()
        self.channels, inner = channels, width * 11 // 4
        self.before_attention, self.before_mixing = Norm(width), Norm(width)
        self.query, self.key, self.value, self.out, self.gate, self.up = (
            nn.Linear(width, size, bias=False)
            for size in (width, width // 2, width // 2, width, inner, inner)
        )
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, x, cos, sin, cache=None):
        """With a `cache` of keys and values, `x` is one token, whose own go into its last row."""
        normal = self.before_attention(x)
        query, key, value = (
            layer(normal).unflatten(-1, (-1, self.channels)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        query, key = rotated(query, cos, sin), rotated(key, cos, sin)
        if cache is not None:
            cache[0, :, :, -1:], cache[1, :, :, -1:] = key, value
            key, value = cache
        options = {"is_causal": cache is None, "enable_gqa": True}
        seen = F.scaled_dot_product_attention(query, key, value, **options)
        x = x + self.out(seen.transpose(1, 2).flatten(2))
        normal = self.before_mixing(x)
        return x + self.down(F.silu(self.gate(normal)) * self.up(normal))


class Llama(nn.Module):
    """From a batch of `length` tokens each, to a row of logits for each token."""

    def __init__(self, vocabulary, width, layers, length):
        super().__init__()
        channels = min(64, width // 2)
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width, channels) for _ in range(layers))
        self.norm, self.head = Norm(width), nn.Linear(width, vocabulary, bias=False)
        frequencies = 1e4 ** -(torch.arange(0, channels, 2) / channels)
        angles = torch.outer(torch.arange(length), frequencies).repeat(1, 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return self.head(self.norm(x)).flatten(0, 1)

    def new_caches(self, batch):
        (length, channels), width = self.cos.shape, self.blocks[0].key.out_features
        return [
            self.cos.new_zeros(2, batch, width // channels, length, channels) for _ in self.blocks
        ]

    def next_tokens(self, tokens, caches, position):
        x = self.embedding(tokens)
        for block, cache in zip(self.blocks, caches, strict=True):
            x = block(x, self.cos[position], self.sin[position], cache[:, :, :, : position + 1])
        return self.head(self.norm(x)).argmax(-1)

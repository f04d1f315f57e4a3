"""Small programs whose kernels most others need too: loading a model, layers, and optimizers."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

import eagerbackend as eb
from eagerbackend._devices.device import Device

_FLOATS = torch.float32, torch.float16, torch.bfloat16, torch.float64
_DTYPES = (*_FLOATS, torch.int64, torch.int32, torch.bool)
_WIDTH = 256


def _fills_and_copies() -> Iterator[Any]:
    yield torch.arange(_WIDTH)
    for dtype in _DTYPES:
        x = _given(_WIDTH, _WIDTH, dtype=dtype)
        yield torch.zeros_like(x), x.clone(), x.t().contiguous(), x[:, :9].contiguous()
        yield _given(_WIDTH, dtype=dtype).to(torch.float32), _given(_WIDTH).to(dtype)


def _single_ops() -> Iterator[Any]:
    function: Any
    for function in (torch.add, torch.sub, torch.mul, torch.div):
        yield function(_given(_WIDTH), _given(_WIDTH)), function(_given(_WIDTH), 2.0)
    for function in (torch.sum, torch.mean, torch.amax, torch.argmax, torch.norm):
        yield function(_given(9, _WIDTH)), function(_given(9, _WIDTH), dim=1)
    for function in (F.softmax, F.log_softmax):
        yield function(_given(9, _WIDTH), dim=1)


def _layers() -> Iterator[Any]:
    """A product's kernel depends on its number of rows, and on what follows it."""
    finishes = torch.Tensor.detach, F.relu, F.gelu, lambda y: y + _given(*y.shape)
    for rows, finish, has_bias in itertools.product((1, 16, 512), finishes, (False, True)):
        bias = _given(_WIDTH) if has_bias else None
        yield finish(F.linear(_given(rows, _WIDTH), _given(_WIDTH, _WIDTH), bias))
    for rows in (16, 512):
        x, weight = _given(rows, _WIDTH), _given(_WIDTH, _WIDTH)
        yield x @ weight, x.t() @ _given(rows, _WIDTH), x.sum(0)
    yield F.layer_norm(_given(9, _WIDTH), [_WIDTH], _given(_WIDTH), _given(_WIDTH))
    for is_causal in (False, True):
        heads = [_given(2, 64, 4, 64).transpose(1, 2) for _ in range(3)]
        yield F.scaled_dot_product_attention(heads[0], heads[1], heads[2], is_causal=is_causal)


def _step_optimizers() -> None:
    weights = [_given(9, _WIDTH).requires_grad_() for _ in range(4)]
    optimizers = [
        torch.optim.SGD(weights[:1]),
        torch.optim.SGD(weights[1:2], momentum=0.9),
        torch.optim.Adam(weights[2:3]),
        torch.optim.AdamW(weights[3:]),
    ]
    for _ in range(2):  # the first step makes the state
        for weight, optimizer in zip(weights, optimizers, strict=True):
            weight.grad = _given(*weight.shape)
            optimizer.step()
        eb.synchronize()


def _given(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """With its values in memory, so that no fill becomes part of the kernel that reads it."""
    device = eb.get_backend()
    with eb.backend(None):
        return eb.Tensor(torch.ones(shape, dtype=dtype), device)


def compile_common_kernels(device: Device) -> None:
    with eb.backend(device), eb.configure(compile="wait", strict=False, verify=False):
        results = [*_fills_and_copies(), *_single_ops(), *_layers()]
        eb.synchronize()  # all at once, so that they are compiled together
        del results
        _step_optimizers()

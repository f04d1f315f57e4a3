"""The fused layers that `nn.MultiheadAttention` and `nn.TransformerEncoder` use for inference."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eagerbackend._core import torch_internals
from eagerbackend._frontend.composed.decompositions import MISFIT, decomposition
from eagerbackend._frontend.schema import map_tensors, tensors_in
from eagerbackend._frontend.tensor import device_of
from eagerbackend._ops.rule import require

_aten = torch.ops.aten
_BY_SAMPLE = 1  # the type of a mask that hides keys; the others have a row for each query


def _hidden(mask: Tensor, kind: int | None, shape: tuple[int, ...]) -> Tensor:
    """Torch's kernel takes any mask for a bool one."""
    hidden = (mask[:, None, None] if kind == _BY_SAMPLE and mask.dim() == 2 else mask).bool()
    pairs = zip(reversed(hidden.shape), reversed(shape), strict=False)
    require(hidden.dim() in (2, 4) and all(n in (1, size) for n, size in pairs), MISFIT)
    return hidden


@decomposition("_native_multi_head_attention", trial=None)
def _attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Any]:
    width, heads, weight, bias, *projection, mask, gives_weights, averages, kind = rest
    fits = query.dim() == 3 and query.shape == key.shape == value.shape and query.numel()
    fits = fits and query.shape[2] == width and weight.shape == (3 * width, width)
    require(fits and heads > 0 and width % heads == 0, MISFIT)
    inputs = map(F.linear, (query, key, value), weight.chunk(3), bias.chunk(3))
    query, key, value = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in inputs)
    hidden = None if mask is None else _hidden(mask, kind, (*query.shape[:3], key.shape[2]))
    if gives_weights:
        scores = query / math.sqrt(width // heads) @ key.mT
        weights = (scores if hidden is None else scores.masked_fill(hidden, -math.inf)).softmax(3)
        mixed, weights = weights @ value, weights.mean(1) if averages else weights
    elif hidden is None:
        mixed, weights = F.scaled_dot_product_attention(query, key, value), None
    else:
        mixed, weights = F.scaled_dot_product_attention(query, key, value, ~hidden), None
        mixed = mixed.masked_fill(hidden.all(-1, keepdim=True), math.nan)
    return F.linear(mixed.transpose(1, 2).flatten(2), *projection), weights


@decomposition("_transformer_encoder_layer_fwd", trial=None)
def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    attending, (has_gelu, norms_first, eps), weights = rest[:4], rest[4:7], rest[7:15]
    mask, kind = rest[15:]

    def attend(x: Tensor) -> Tensor:
        return _attention(x, x, x, width, heads, *attending, mask, False, False, kind)[0]

    def feed_forward(x: Tensor) -> Tensor:
        wide = F.linear(x, *weights[4:6])
        return F.linear(F.gelu(wide) if has_gelu else wide.relu(), *weights[6:])

    for block, (scale, shift) in (attend, weights[:2]), (feed_forward, weights[2:4]):
        if norms_first:
            x = x + block(F.layer_norm(x, [width], scale, shift, eps))
        else:
            x = F.layer_norm(x + block(x), [width], scale, shift, eps)
    return x


def _is_mask_of(x: Tensor, mask: Tensor) -> bool:
    return x.dim() == 3 and mask.shape == x.shape[:2] and mask.dtype == torch.bool


@decomposition("_nested_tensor_from_mask_left_aligned", trial=None)
def _is_left_aligned(x: Tensor, mask: Tensor) -> bool:
    require(_is_mask_of(x, mask), MISFIT)
    return not (mask[:, 1:] > mask[:, :-1]).any().item()


def _is_off_the_cpu(x: Tensor, *_: Any) -> bool:
    device = device_of(x)
    return not x.is_cpu or (device is not None and device.target.is_gpu)


@decomposition("_nested_tensor_from_mask", trial=None, applies=_is_off_the_cpu, on_host=True)
def _nested(x: Tensor, mask: Tensor, checks: bool) -> Tensor:
    require(_is_mask_of(x, mask) and not (checks and not _is_left_aligned(x, mask)), MISFIT)
    places = torch.arange(x.shape[1], device=x.device)
    return _Padded(x.clone(), places >= mask.sum(1, keepdim=True))


class _Padded(Tensor):
    """Stands for the nested tensor of an encoder's sequences, which only the host could hold. A
    layer's other ops take each token by itself, so they may run on the padding too."""

    __torch_function__ = torch_internals.no_torch_function
    is_nested = True
    dense: Tensor
    padding: Tensor

    def __new__(cls, dense: Tensor, padding: Tensor) -> Any:
        kind = {"dtype": dense.dtype, "device": dense.device}
        made = torch_internals.make_wrapper(cls, dense.shape, dense.stride(), **kind)
        made.dense, made.padding = dense, padding
        return made

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        padding = next(t.padding for t in tensors_in(args) if isinstance(t, cls))
        args = [*map_tensors(lambda t: t.dense if isinstance(t, cls) else t, args)]
        if op is _aten.unbind.int:
            return [
                row[~hidden.to(row.device)] for row, hidden in zip(args[0], padding, strict=True)
            ]
        if op is _aten.to_padded_tensor.default:
            return _filled(padding.to(args[0].device), *args)
        if op is _aten._transformer_encoder_layer_fwd.default:
            args = [_filled(padding, args[0], 0, args[0].shape), *args[1:18], padding, _BY_SAMPLE]
        elif op is _aten._native_multi_head_attention.default:
            tokens = (_filled(padding, x, 0, x.shape) for x in args[:3])
            args = [*tokens, *args[3:9], padding, False, False, _BY_SAMPLE]
        return map_tensors(lambda t: cls(t, padding), op(*args, **(kwargs or {})))


def _filled(padding: Tensor, x: Tensor, value: float, shape: Any = None) -> Tensor:
    """By default it is as long as the longest sequence."""
    length = shape[1] if shape else int((~padding).sum(1).max())
    x = x.masked_fill(padding.unsqueeze(2), value)
    return x if length == x.shape[1] else F.pad(x, (0, 0, 0, length - x.shape[1]), value=value)

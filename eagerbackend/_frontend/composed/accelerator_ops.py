"""Calls that torch and libraries make only off the CPU, written with ops that the CPU has."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from eagerbackend._core import torch_internals
from eagerbackend._frontend.composed import attention_dropout
from eagerbackend._frontend.composed.attention_dropout import (
    ATTENTION,
    additive,
    choose_attention,
    plain_attention,
)
from eagerbackend._frontend.composed.widening import widened
from eagerbackend._frontend.schema import map_tensors
from eagerbackend._frontend.tensor import device_of

_aten = torch.ops.aten
_plain_dropout: Any = torch_internals.composite_kernel(_aten.dropout_.default, implicit=True)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return widened(gates) if bias is None else widened(gates) + bias


def _lstm_cell(
    inputs: Tensor, hiddens: Tensor, cell: Tensor, input_bias: Any = None, hidden_bias: Any = None
) -> tuple[Tensor, ...]:
    """The last result, a workspace for the fused gradient, is not needed."""
    gates = _biased(inputs, input_bias) + _biased(hiddens, hidden_bias)
    admit, keep, new, show = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
    hidden = show.sigmoid() * cell.tanh()
    return hidden.to(inputs.dtype), cell.to(inputs.dtype), inputs.new_empty(0)


def _gru_cell(
    inputs: Tensor, hiddens: Tensor, hidden: Tensor, input_bias: Any = None, hidden_bias: Any = None
) -> tuple[Tensor, ...]:
    x, h = _biased(inputs, input_bias).chunk(3, 1), _biased(hiddens, hidden_bias).chunk(3, 1)
    reset, keep = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    new = (x[2] + reset * h[2]).tanh()
    return (new + keep * (hidden - new)).to(inputs.dtype), inputs.new_empty(0)


def _product(multiply: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def with_dtype(*args: Any, **scales: Any) -> Tensor:
        *operands, dtype = args
        if dtype not in (operands[-1].dtype, widened(operands[-1]).dtype):
            raise RuntimeError(f"out_dtype is {dtype}, and must be the factors' dtype or float32")
        return multiply(*(t.to(dtype) for t in operands), **scales)

    return with_dtype


# The steps of `SyncBatchNorm`.
def _but_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _along_channels(x: Tensor, values: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.dim() - 2))


def _statistics(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(widened(x), _but_channels(x), correction=0)
    return mean, (variance + eps).rsqrt()


def _joint_statistics(
    x: Tensor, means: Tensor, scales: Tensor, running_mean: Any, running_variance: Any, *rest: Any
) -> tuple[Tensor, Tensor]:
    momentum, eps, counts = rest
    total = widened(counts).sum()
    shares = counts.view(-1, 1) / total
    mean = (means * shares).sum(0)
    variance = ((scales.pow(-2) - eps + (means - mean).square()) * shares).sum(0)
    for running, new in (running_mean, mean), (running_variance, variance * total / (total - 1)):
        if running is not None:
            running.lerp_(new.to(running.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def _normalized(x: Tensor, weight: Any, bias: Any, mean: Tensor, scale: Tensor, eps: float) -> Any:
    scale = scale if weight is None else scale * weight
    y = (x - _along_channels(x, mean)) * _along_channels(x, scale)
    return (y if bias is None else y + _along_channels(x, bias)).to(x.dtype)


def _gradient_sums(
    grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Any, *wanted: bool
) -> tuple[Tensor, ...]:
    total = widened(grad).sum(_but_channels(x))
    moment = (grad * (x - _along_channels(x, mean))).sum(_but_channels(x))
    dtype = x.dtype if weight is None else weight.dtype
    return total, moment, (moment * scale).to(dtype), total.to(dtype, copy=True)


def _input_gradient(
    grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Any, *sums: Tensor
) -> Tensor:
    total, moment, count = sums[0], sums[1], sums[2].sum()
    slope = _along_channels(x, moment * scale.square() / count)
    rest = grad - _along_channels(x, total / count) - (x - _along_channels(x, mean)) * slope
    return (rest * _along_channels(x, scale if weight is None else scale * weight)).to(x.dtype)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Any = None, dropout: float = 0.0,
    is_causal: bool = False, **options: Any,
) -> Tensor:  # fmt: skip
    """Makes the CPU's choice of kernel. Torch's own would store all the scores, or ask NVIDIA."""
    given, parts = (query, key, value, mask, dropout, is_causal), (query, key, value)
    masks = None, torch.bool, query.dtype
    is_valid = all(t.dtype == query.dtype and t.dim() > 1 and not t.is_nested for t in parts)
    if not is_valid or (kind := getattr(mask, "dtype", None)) not in (*masks, torch.float32):
        return plain_attention(*given, **options)
    is_usual = kind in masks and all(t.dim() == 4 and t.numel() for t in parts)
    is_fused = is_usual and choose_attention(*given, **options) == SDPBackend.FLASH_ATTENTION.value
    mask = additive(mask, query.dtype)
    if not is_fused:
        unfused = _aten._scaled_dot_product_attention_math
        return unfused(*parts, mask, dropout, is_causal, **options)[0]
    fused, scale = _aten._scaled_dot_product_flash_attention_for_cpu, options.get("scale")
    return fused(*parts, dropout, is_causal, attn_mask=mask, scale=scale)[0]


def _dropout_in_place(x: Tensor, p: float, train: bool) -> Tensor:
    """Torch's own would keep a mask of `x`'s dtype for the gradient."""
    if not (train and 0 < p < 1 and x.is_floating_point()) or torch.is_inference_mode_enabled():
        return _plain_dropout(x, p, train)
    mask = x.new_zeros(x.shape, dtype=torch.bool).bernoulli_(1 - p)
    return x.mul_(mask).mul_(1 / (1 - p))


# Autograd follows the ops inside these.
COMPOSITES: dict[Any, Callable[..., Any]] = {
    ATTENTION: functools.partial(attention_dropout.attend, _attention),
    _aten.dropout_.default: _dropout_in_place,
    _aten._thnn_fused_lstm_cell.default: _lstm_cell,
    _aten._thnn_fused_gru_cell.default: _gru_cell,
    _aten.batch_norm_stats.default: _statistics,
    _aten.batch_norm_gather_stats_with_counts.default: _joint_statistics,
    _aten.batch_norm_elemt.default: _normalized,
    _aten.batch_norm_backward_reduce.default: _gradient_sums,
    _aten.batch_norm_backward_elemt.default: _input_gradient,
    **{
        getattr(_aten, name).dtype: _product(getattr(torch, name))
        for name in ("mm", "bmm", "addmm", "baddbmm")
    },
}


def _packed(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """The batch sizes stay on the host."""
    values, sizes = _aten._pack_padded_sequence(x.cpu(), lengths, batch_first)
    return values.to(x.device), sizes.cpu()


def _are_integers_on_a_host(x: Tensor, *bins: Any) -> bool:
    """A GPU counts them as they are, since it may lack float64."""
    device = device_of(x)
    return not x.is_floating_point() and device is not None and device.target.is_host


def _histogram(x: Tensor, *bins: Any) -> Tensor:
    return torch.histc(x.double(), *bins).to(x.dtype)


def _widening(softmax: Callable[..., Tensor]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return lambda x, dim, widens: widens, lambda x, dim, widens: softmax(x.float(), dim, False)


def _narrowing(backward: Callable[..., Tensor]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """For the gradient of a softmax that widened its input."""
    return (
        lambda grad, y, dim, dtype: dtype != grad.dtype,
        lambda grad, y, dim, dtype: backward(grad, y, dim, grad.dtype).to(dtype),
    )


def _in_float32(op: Callable[..., Tensor]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def has_halves(x: Tensor, *rest: Any) -> bool:
        return x.dtype in (torch.float16, torch.bfloat16)

    def compute(x: Tensor, *rest: Any) -> Tensor:
        wide = map_tensors(lambda t: t.float() if t.dtype == x.dtype else t, (x, *rest))
        return op(*wide).to(x.dtype)

    return has_halves, compute


_NO_HALVES_ON_THE_CPU = (
    "_upsample_bilinear2d_aa _upsample_bicubic2d_aa avg_pool3d multi_margin_loss"
)


def _always(*args: Any) -> bool:
    return True


# For each op, which of its calls the CPU's kernel would refuse, and what computes those.
SUBSTITUTES: dict[Any, tuple[Callable[..., Any], Callable[..., Any]]] = {
    _aten.histc.default: (_are_integers_on_a_host, _histogram),
    **{
        op: (_always, lambda *args: False)
        for packet in (_aten._use_cudnn_ctc_loss, _aten._use_miopen_ctc_loss)
        for op in (packet.default, packet.Tensor)
    },
    _aten._softmax.default: _widening(_aten._softmax),
    _aten._log_softmax.default: _widening(_aten._log_softmax),
    _aten._softmax_backward_data.default: _narrowing(_aten._softmax_backward_data),
    _aten._log_softmax_backward_data.default: _narrowing(_aten._log_softmax_backward_data),
    **{
        op: _in_float32(op)
        for name in _NO_HALVES_ON_THE_CPU.split()
        for op in (getattr(_aten, name).default, getattr(_aten, f"{name}_backward").default)
    },
    _aten._efficientzerotensor.default: (_always, torch.zeros),
    _aten._pack_padded_sequence.default: (_always, _packed),
    _aten._copy_from.default: (_always, lambda source, target, *flags: target.copy_(source)),
    _aten.record_stream.default: (_always, lambda x, stream: None),  # a device has one stream
    **{op: (_always, kernel) for op, kernel in COMPOSITES.items()},
}

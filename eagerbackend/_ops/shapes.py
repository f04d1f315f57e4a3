"""The shapes of results that follow from the operands' by arithmetic.

Torch has accepted the call, and `probed` are its results. A formula makes that call stand for
others, so it also compares whatever torch checks, beyond which sizes are equal. It returns None
where the call stands only for itself, as do those of `exact_probe` rules that have no formula here.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from eagerbackend._ir.recipe import Layout
from eagerbackend._ir.step import contiguous_strides

Shapes = Sequence[Sequence[int]] | None


class ShapeRule(NamedTuple):
    """`formula(probed, *arguments)` gets layouts for tensors. `sizes` names the arguments that are
    sizes too; any other number is a constant."""

    formula: Callable[..., Shapes]
    sizes: tuple[str, ...]


SHAPES: dict[str, ShapeRule] = {}
UPSAMPLING = [
    *(f"{name}{n}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)),
    *(f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
]


def _shapes(names: str, sizes: str = "") -> Callable[[Callable[..., Shapes]], Any]:
    def register(formula: Callable[..., Shapes]) -> Any:
        SHAPES.update(dict.fromkeys(names.split(), ShapeRule(formula, tuple(sizes.split()))))
        return formula

    return register


def _resized(x: Layout, dim: int, size: int) -> list[int]:
    shape = list(x.shape)
    shape[dim] = size
    return shape


_shapes("roll")(lambda probed, x, *_: [x.shape])


@_shapes("cat")
def _cat(probed: Any, pieces: Sequence[Layout], dim: int) -> Shapes:
    shapes = [piece.shape for piece in pieces if piece.shape != (0,)]  # torch skips those
    shape = list(shapes[0])
    shape[dim] = sum(one[dim] for one in shapes)
    return [shape]


@_shapes("stack")
def _stack(probed: Any, pieces: Sequence[Layout], dim: int) -> Shapes:
    shape = list(pieces[0].shape)
    shape.insert(dim % (len(shape) + 1), len(pieces))
    return [shape]


@_shapes("repeat", sizes="repeats")
def _repeat(probed: Any, x: Layout, counts: Sequence[int]) -> Shapes:
    shape = (1,) * (len(counts) - len(x.shape)) + x.shape
    return [[size * count for size, count in zip(shape, counts, strict=True)]]


@_shapes("arange", sizes="start end step")
def _arange(probed: Any, *bounds: Any, **_: Any) -> Shapes:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    is_whole = not any(isinstance(bound, float | bool) for bound in bounds)
    if not is_whole or probed[0].itemsize < 4 or step < 1 or not start < end < 2**24:
        return None
    return [[(end - start + step - 1) // step]]


@_shapes("constant_pad_nd")
def _constant_pad(probed: Any, x: Layout, padding: Sequence[int], *_: Any) -> Shapes:
    shape = list(x.shape)
    for dim, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True)):
        if shape[-1 - dim] + min(before, 0) + min(after, 0) <= 0:
            return None
        shape[-1 - dim] += before + after
    return [shape]


@_shapes("topk", sizes="k")
def _topk(probed: Any, x: Layout, k: int, dim: int, *_: Any) -> Shapes:
    if not x.shape or k > x.shape[dim]:
        return None
    return [_resized(x, dim, k)] * 2


@_shapes("_fft_r2c")
def _real_fft(probed: Any, x: Layout, dims: Sequence[int], _: int, one_sided: bool) -> Shapes:
    return [_resized(x, dims[-1], x.shape[dims[-1]] // 2 + 1) if one_sided else x.shape]


@_shapes("_fft_c2r", sizes="last_dim_size")
def _inverse_real_fft(probed: Any, x: Layout, dims: Sequence[int], _: int, size: int) -> Shapes:
    return [_resized(x, dims[-1], size)] if 0 < size // 2 == x.shape[dims[-1]] - 1 else None


@_shapes("glu")
def _glu(probed: Any, x: Layout, dim: int) -> Shapes:
    shape = list(x.shape)
    shape[dim], odd = divmod(shape[dim], 2)
    return None if odd else [shape]


@_shapes("glu_backward")
def _glu_backward(probed: Any, grad: Layout, x: Layout, dim: int) -> Shapes:
    return [x.shape] if _glu(probed, x, dim) == [list(grad.shape)] else None


def _is_grouped(x: Layout, batch: int, channels: int, places: int, groups: int) -> bool:
    whole = x.shape[:2] == (batch, channels) and math.prod(x.shape[2:]) == places
    return whole and channels % groups == 0


@_shapes("native_group_norm", sizes="N C HxW")
def _group_norm(probed: Any, x: Layout, weight: Any, bias: Any, *sizes: int) -> Shapes:
    return [x.shape, *[(sizes[0], sizes[3])] * 2] if _is_grouped(x, *sizes[:4]) else None


@_shapes("native_group_norm_backward", sizes="N C HxW")
def _group_norm_backward(probed: Any, grad: Layout, x: Layout, mean: Layout, *rest: Any) -> Shapes:
    rstd, _, batch, channels, places, groups, _ = rest
    fits = grad.shape == x.shape and mean.shape == rstd.shape == (batch, groups)
    if fits and _is_grouped(x, batch, channels, places, groups):
        return [x.shape, (channels,), (channels,)]
    return None


@_shapes("embedding_dense_backward")
def _embedding_backward(probed: Any, grad: Layout, index: Layout, rows: int, *_: Any) -> Shapes:
    return [(rows, grad.shape[-1])] if grad.shape[:-1] == index.shape else None


@_shapes("convolution")
def _convolution(probed: Any, x: Layout, weight: Layout, bias: Any, *settings: Any) -> Shapes:
    stride, padding, dilation, transposed, extra, groups = settings
    rank = len(x.shape)
    # In three dimensions, the order of the result depends on which kernel suits the sizes.
    is_plain = rank < 5 or all(t.strides == contiguous_strides(t.shape) for t in (x, weight))
    channels = weight.shape[0] if transposed else weight.shape[1] * groups
    if not is_plain or rank != len(weight.shape) or 0 in x.shape or x.shape[1] != channels:
        return None
    shape = [x.shape[0], weight.shape[1] * groups if transposed else weight.shape[0]]
    if weight.shape[0] % groups or (bias is not None and bias.shape != (shape[1],)):
        return None
    for dim, (size, taps) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True)):
        step, margin, gap, more = (s[dim % len(s)] for s in (stride, padding, dilation, extra))
        reach = gap * (taps - 1) + 1 - 2 * margin
        shape.append((size - 1) * step + reach + more if transposed else (size - reach) // step + 1)
    return [shape] if all(size > 0 for size in shape) else None


@_shapes("convolution_backward", sizes="bias_sizes")
def _convolution_backward(
    probed: Any, grad: Layout, x: Layout, weight: Layout, *rest: Any
) -> Shapes:
    fits = _convolution(probed, x, weight, None, *rest[1:-1]) == [list(grad.shape)]
    # Some of torch's kernels also return gradients that were not asked for.
    is_as_asked = [result is not None for result in probed] == list(rest[-1])
    return [x.shape, weight.shape, grad.shape[1:2]] if fits and is_as_asked else None


@_shapes("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    probed: Any, query: Layout, key: Layout, value: Layout, *_: Any, **__: Any
) -> Shapes:
    rows = query.shape[:3]
    return None if query.shape[1] % key.shape[1] else [(*rows, value.shape[3]), rows]


@_shapes("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(probed: Any, grad: Layout, *operands: Layout, **_: Any) -> Shapes:
    return _attention(probed, *operands[:3]) and [x.shape for x in operands[:3]]


def _spatial(count: int, probed: Any, *arguments: Any) -> Shapes:
    """For an op on the last `count` dimensions, which stay as they are. The others may change."""
    tensors = [x for x in arguments if isinstance(x, Layout)]
    for tensor in tensors:
        [*map(int, tensor.shape[-count:])]
    return [(*tensors[0].shape[:-count], *result.shape[-count:]) for result in probed]


def _resampled(count: int, probed: Any, grad: Layout, _: Any, shape: Any, *__: Any) -> Shapes:
    [*map(int, shape[-count:])]
    return _spatial(count, probed, grad)


for _n in (1, 2, 3):
    _windowed = f"""max_pool{_n}d_with_indices avg_pool{_n}d _adaptive_avg_pool{_n}d
        reflection_pad{_n}d replication_pad{_n}d""".split()
    _upsampling = [name for name in UPSAMPLING if name.endswith(f"{_n}d")]
    for _name in (*_windowed, *_upsampling, *(f"{name}_backward" for name in _windowed)):
        _shapes(_name)(functools.partial(_spatial, _n))
    for _name in _upsampling:
        _shapes(f"{_name}_backward", sizes="input_size")(functools.partial(_resampled, _n))

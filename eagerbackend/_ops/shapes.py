"""The shapes of results that follow from the operands' by arithmetic.

Torch has accepted the call, and `probed` are its results. A formula makes that call stand for
others, so it also compares whatever torch checks, beyond which sizes are equal. It returns None
where the call stands only for itself, as do those of `exact_probe` rules that have no formula here.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from eagerbackend._core.recurrent_cells import GATES, SLOPES
from eagerbackend._core.sizes import hints
from eagerbackend._ir.recipe import Layout
from eagerbackend._ir.step import contiguous_strides
from eagerbackend._ir.value import broadcast_shapes

Shapes = Sequence[Sequence[int]] | None


class ShapeRule(NamedTuple):
    """`formula(probed, *arguments)` gets layouts for tensors. `sizes` names the arguments that are
    sizes too; any other number is a constant. `kept(*arguments)` are the sizes that a small call
    has to share with the real one, since torch or the formula relates them to others."""

    formula: Callable[..., Shapes]
    sizes: tuple[str, ...]
    kept: Callable[..., Iterable[int]]


SHAPES: dict[str, ShapeRule] = {}
UPSAMPLING = [
    *(f"{name}{n}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)),
    *(f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
]
ANTIALIASED = ["_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"]


def _shapes(
    names: str, sizes: str = "", kept: Callable[..., Iterable[int]] = lambda *_: ()
) -> Callable[[Callable[..., Shapes]], Any]:
    def register(formula: Callable[..., Shapes]) -> Any:
        SHAPES.update(dict.fromkeys(names.split(), ShapeRule(formula, tuple(sizes.split()), kept)))
        return formula

    return register


def _resized(x: Layout, dim: int, size: int) -> list[int]:
    shape = list(x.shape)
    shape[dim] = size
    return shape


def _last(count: int, *arguments: Any) -> list[int]:
    """The last sizes of each tensor."""
    return [size for x in arguments if isinstance(x, Layout) for size in x.shape[-count:]]


_shapes("roll")(lambda probed, x, *_: [x.shape])


@_shapes("cat")
def _cat(probed: Any, pieces: Sequence[Layout], dim: int) -> Shapes:
    shapes = [piece.shape for piece in pieces if piece.shape != (0,)]  # torch skips those
    shape = list(shapes[0])
    shape[dim] = sum(one[dim] for one in shapes)
    return [shape]


@_shapes("stack", kept=lambda pieces, _: [len(pieces)])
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
    limit = {4: 2**31, 8: 2**52}.get(probed[0].itemsize)
    if not is_whole or limit is None or step < 1 or not start < end < limit:
        return None
    return [[(end - start + step - 1) // step]]


@_shapes("eye", sizes="n m")
def _eye(probed: Any, rows: int, columns: int | None = None, **_: Any) -> Shapes:
    return [(rows, rows if columns is None else columns)]


@_shapes("narrow_copy", kept=lambda x, dim, *_: [x.shape[dim]])
def _narrow_copy(probed: Any, x: Layout, dim: int, start: int, length: int) -> Shapes:
    int(x.shape[dim])
    return [_resized(x, dim, length)]


@_shapes("channel_shuffle", kept=lambda x, _: x.shape[1:2])
def _channel_shuffle(probed: Any, x: Layout, groups: int) -> Shapes:
    return None if x.shape[1] % groups else [x.shape]


@_shapes("linalg_cross", kept=lambda *_: [3])
def _cross(probed: Any, a: Layout, b: Layout, dim: int = -1) -> Shapes:
    return [broadcast_shapes(a.shape, b.shape)] if a.shape[dim] == b.shape[dim] == 3 else None


@_shapes("_pdist_forward")
def _pairs(probed: Any, x: Layout, _: float) -> Shapes:
    return [[x.shape[0] * (x.shape[0] - 1) // 2]]


def _cropped(x: Layout, padding: Sequence[int], *_: Any) -> list[int]:
    return [x.shape[-1 - position // 2] for position, margin in enumerate(padding) if margin < 0]


@_shapes("constant_pad_nd", kept=_cropped)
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


@_shapes("_fft_c2r", "last_dim_size", lambda x, dims, _, size: [x.shape[dims[-1]], size])
def _inverse_real_fft(probed: Any, x: Layout, dims: Sequence[int], _: int, size: int) -> Shapes:
    return [_resized(x, dims[-1], size)] if 0 < size // 2 == x.shape[dims[-1]] - 1 else None


@_shapes("glu", kept=lambda x, dim: [x.shape[dim]])
def _glu(probed: Any, x: Layout, dim: int) -> Shapes:
    shape = list(x.shape)
    shape[dim], odd = divmod(shape[dim], 2)
    return None if odd else [shape]


@_shapes("glu_backward", kept=lambda grad, x, dim: [grad.shape[dim], x.shape[dim]])
def _glu_backward(probed: Any, grad: Layout, x: Layout, dim: int) -> Shapes:
    return [x.shape] if _glu(probed, x, dim) == [list(grad.shape)] else None


def _is_grouped(x: Layout, batch: int, channels: int, places: int, groups: int) -> bool:
    whole = x.shape[:2] == (batch, channels) and math.prod(x.shape[2:]) == places
    return whole and channels % groups == 0


def _of_a_sample(x: Layout, *rest: Any) -> list[int]:
    groups = rest[-2]
    return [*x.shape[1:], math.prod(hints(x.shape[2:])), groups]


@_shapes("native_group_norm", "N C HxW", _of_a_sample)
def _group_norm(probed: Any, x: Layout, weight: Any, bias: Any, *sizes: int) -> Shapes:
    return [x.shape, *[(sizes[0], sizes[3])] * 2] if _is_grouped(x, *sizes[:4]) else None


@_shapes("native_group_norm_backward", "N C HxW", _of_a_sample)
def _group_norm_backward(probed: Any, grad: Layout, x: Layout, mean: Layout, *rest: Any) -> Shapes:
    rstd, _, batch, channels, places, groups, _ = rest
    fits = grad.shape == x.shape and mean.shape == rstd.shape == (batch, groups)
    if fits and _is_grouped(x, batch, channels, places, groups):
        return [x.shape, (channels,), (channels,)]
    return None


def _of_the_weight(x: Layout, *rest: Any) -> list[int]:
    return [size for one in rest if isinstance(one, Layout) for size in one.shape] + [x.shape[1]]


@_shapes("_weight_int8pack_mm _weight_int4pack_mm_for_cpu", kept=_of_the_weight)
def _with_packed_weight(probed: Any, x: Layout, weight: Layout, *rest: Any) -> Shapes:
    """Torch asks for multiples of all sizes but the rows, and takes some of that on trust."""
    (columns, stored), depth, scales = map(int, weight.shape), int(x.shape[1]), rest[-1]
    if len(rest) == 1:
        fits = stored == depth and scales.shape == (columns,)
    else:
        fits = 2 * stored == depth and scales.shape == (depth // rest[0], columns, 2)
    return [(x.shape[0], columns)] if fits else None


@_shapes("embedding_dense_backward")
def _embedding_backward(probed: Any, grad: Layout, index: Layout, rows: int, *_: Any) -> Shapes:
    return [(rows, grad.shape[-1])] if grad.shape[:-1] == index.shape else None


@_shapes("grid_sampler_2d grid_sampler_3d", kept=lambda x, grid, *_: grid.shape[-1:])
def _sampled(probed: Any, x: Layout, grid: Layout, *_: Any) -> Shapes:
    return [(*x.shape[:2], *grid.shape[1:-1])] if grid.shape[-1] == len(x.shape) - 2 else None


@_shapes("grid_sampler_2d_backward grid_sampler_3d_backward", kept=lambda *args: args[2].shape[-1:])
def _sampled_backward(probed: Any, grad: Layout, x: Layout, grid: Layout, *_: Any) -> Shapes:
    return [x.shape, grid.shape] if _sampled(probed, x, grid) == [grad.shape] else None


def _convolved(groups: int, *tensors: Layout) -> list[int]:
    """Their places and taps, and the channels if those are grouped."""
    channels = [tensors[-1].shape[0], *(x.shape[1] for x in tensors)] if groups > 1 else []
    return [*channels, *(size for x in tensors for size in x.shape[2:])]


@_shapes("convolution", kept=lambda x, weight, *rest: _convolved(rest[-1], x, weight))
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


@_shapes("convolution_backward", "bias_sizes", lambda *args: _convolved(args[-2], *args[:3]))
def _convolution_backward(
    probed: Any, grad: Layout, x: Layout, weight: Layout, *rest: Any
) -> Shapes:
    fits = _convolution(probed, x, weight, None, *rest[1:-1]) == [list(grad.shape)]
    # Some of torch's kernels also return gradients that were not asked for.
    is_as_asked = [result is not None for result in probed] == list(rest[-1])
    return [x.shape, weight.shape, grad.shape[1:2]] if fits and is_as_asked else None


def _heads(*arguments: Any) -> list[int]:
    return [x.shape[1] for x in arguments if isinstance(x, Layout)]


_FLASH = "_scaled_dot_product_flash_attention_for_cpu"


@_shapes(f"{_FLASH} dropout_attention", kept=_heads)
def _attention(
    probed: Any, query: Layout, key: Layout, value: Layout, *_: Any, **__: Any
) -> Shapes:
    rows = query.shape[:3]
    return None if query.shape[1] % key.shape[1] else [(*rows, value.shape[3]), rows]


@_shapes(f"{_FLASH}_backward dropout_attention_backward", kept=_heads)
def _attention_backward(probed: Any, grad: Layout, *operands: Layout, **_: Any) -> Shapes:
    return _attention(probed, *operands[:3]) and [x.shape for x in operands[:3]]


@_shapes("recurrence", kept=lambda shares, hidden, cell, weight, *_: weight.shape)
def _recurrence(probed: Any, shares: Layout, hidden: Layout, *rest: Any) -> Shapes:
    (keeps_slopes, kind, _, _), rows, units = rest[-4:], shares.shape[:-1], hidden.shape[1]
    memo = *rows, (SLOPES[kind] + 1) * units
    return [(*rows, units), hidden.shape, memo if keeps_slopes else (0,)]


@_shapes("recurrence_backward", kept=lambda grad, carry, memo, x, *_: [memo.shape[-1], *x.shape])
def _recurrence_backward(probed: Any, grad: Layout, carry: Layout, *rest: Any) -> Shapes:
    _, weight, kind, *_ = rest
    gates = (*grad.shape[:-1], weight.shape[0])
    return [gates, gates if kind == "gru" else (0,), carry.shape]


def _widths(*arguments: Any) -> list[int]:
    return _last(1, *arguments)


def _cell(kind: str, probed: Any, x: Layout, h: Layout, state: Layout, *_: Any) -> Shapes:
    rows, units = state.shape
    if not x.shape == h.shape == (rows, GATES[kind] * units):
        return None
    return [*[state.shape] * (len(probed) - 1), (rows, SLOPES[kind] * units)]


for _kind in "gru", "lstm":
    _shapes(f"_thnn_fused_{_kind}_cell", kept=_widths)(functools.partial(_cell, _kind))


@_shapes("_thnn_fused_gru_cell_backward", kept=_widths)
def _gru_cell_backward(probed: Any, grad: Layout, workspace: Layout, has_bias: bool) -> Shapes:
    rows, units = grad.shape
    is_usual = workspace.shape == (rows, SLOPES["gru"] * units) and not has_bias
    return [*[(rows, GATES["gru"] * units)] * 2, grad.shape, (), ()] if is_usual else None


@_shapes("_thnn_fused_lstm_cell_backward_impl", kept=_widths)
def _lstm_cell_backward(probed: Any, *arguments: Any) -> Shapes:
    *_, cell, workspace, has_bias = arguments
    rows, units = cell.shape
    is_usual = workspace.shape == (rows, SLOPES["lstm"] * units) and not has_bias
    return [(rows, GATES["lstm"] * units), cell.shape, ()] if is_usual else None


def _spatial(count: int, probed: Any, *arguments: Any) -> Shapes:
    """For an op on the last `count` dimensions, which stay as they are. The others may change."""
    [*map(int, _last(count, *arguments))]
    outer = arguments[0].shape[:-count]
    return [(*outer, *result.shape[len(outer) :]) for result in probed]


def _register_spatial(names: str, count: int) -> None:
    _shapes(names, kept=functools.partial(_last, count))(functools.partial(_spatial, count))


def _register_resampled(name: str, count: int) -> None:
    def kept(grad: Layout, _: Any, shape: Any, *__: Any) -> list[int]:
        return [*_last(count, grad), *shape[-count:]]

    @_shapes(f"{name}_backward", "input_size", kept)
    def backward(probed: Any, grad: Layout, _: Any, shape: Any, *__: Any) -> Shapes:
        [*map(int, shape[-count:])]
        return _spatial(count, probed, grad)

    _register_spatial(name, count)


_register_spatial("pixel_shuffle pixel_unshuffle im2col max_unpool3d", 3)
_register_spatial("col2im max_unpool2d", 2)
for _n in (1, 2, 3):
    _windowed = f"""max_pool{_n}d_with_indices avg_pool{_n}d _adaptive_avg_pool{_n}d
        reflection_pad{_n}d replication_pad{_n}d""".split()
    for _name in _windowed:
        _register_spatial(f"{_name} {_name}_backward", _n)
    _register_spatial(f"adaptive_max_pool{_n}d adaptive_max_pool{_n}d_backward", _n)
for _name in UPSAMPLING:
    _register_resampled(_name, int(_name[-2]))
for _name in ANTIALIASED:
    _register_resampled(_name, 2)

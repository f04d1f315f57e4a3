"""Attention, as kernels of its own."""

import functools
import math
from typing import Any

from eagerbackend._core.contraction import Attention, AttentionForm, DropoutForm
from eagerbackend._core.kernel import (
    GPU_ATTENTION_TILE,
    GPU_FEW_ROWS,
    GPU_MOST_CHANNELS,
    MOST_CHANNELS,
)
from eagerbackend._core.sizes import larger, smaller
from eagerbackend._core.target import Target
from eagerbackend._ir.value import Value, where
from eagerbackend._ops import formulas as f
from eagerbackend._ops import tiled, unfused_attention
from eagerbackend._ops.rule import Call, gpu_rule, require

_NAME = "_scaled_dot_product_flash_attention_for_cpu"
_KEY = 4  # among (batch, head of the keys, head within its group, query, key, channel)
_MISFIT = "its operands do not fit together"
_LEAST_SHARE = 128  # of the rows that pass a GPU's workgroup


def _is_regular(query: Any, key: Any, value: Any) -> bool:
    fits = key.shape == value.shape and query.shape[::3] == key.shape[::3]
    return fits and 0 not in (*query.shape, *key.shape) and query.shape[1] % key.shape[1] == 0


def _beats_native(target: Target, query: Any, key: Any, value: Any, *_: Any) -> bool:
    is_narrow = _is_regular(query, key, value) and query.shape[3] <= MOST_CHANNELS
    return is_narrow and tiled.beats_native(target, query, query.shape[2])


def _tiles(size: int) -> int:
    return (size + GPU_ATTENTION_TILE - 1) // GPU_ATTENTION_TILE


def _has_kernels(call: Call, query: Value, key: Value, value: Value) -> bool:
    """A GPU's have their sums in float32."""
    is_usual = _is_regular(query, key, value) and key.shape[3] <= GPU_MOST_CHANNELS
    return call.target.is_host or (is_usual and query.dtype != "f64")


def _would_waste_tiles(call: Call, query: Value, key: Value) -> bool:
    """Without matrix units, a tile's arithmetic takes longer than to read a long cache. Products
    with few rows keep up, and their scores are a fraction of the cache."""
    if call.target.is_host or call.target.unit_for(query.dtype):
        return False
    rows = query.shape[1] // key.shape[1] * query.shape[2]
    return rows <= GPU_FEW_ROWS and key.shape[2] >= 2 * _LEAST_SHARE


class _Kernels:
    """Lays operands out for the kernels. A single query's heads stand in for queries. `dropout` is
    its draws, its threshold and its factor."""

    def __init__(
        self, call: Call, query: Value, key: Value, causal: bool, scale: Value, mask: Value | None,
        *dropout: Value,
    ) -> None:  # fmt: skip
        self._call, self._scale, self._is_gpu = call, scale, call.target.is_gpu
        self._heads, self._is_folded = key.shape[1], query.shape[2] == 1 and not causal
        self.shape = (*self._by_query(query).shape[:_KEY], *key.shape[2:])
        self._masks, self._dropout = [], list(dropout)
        if mask is not None:
            mask = mask.expand((*query.shape[:3], key.shape[2]))
            self._masks = [self._grouped(mask).unsqueeze(5)]
        form: DropoutForm = ""
        if dropout:
            draws, threshold, factor = dropout
            form, first = ("seeds", draws) if draws.rank == 3 else ("bits", draws.narrow(3, 0, 1))
            require(form == "seeds" or draws.shape[3] == 1 or draws.attr.strides[3] == 1, _MISFIT)
            self._dropout = [self._by_query(first), threshold.to("i32"), factor.to("f32")]
        width = int(_tiles(key.shape[3])) if self._is_gpu else 0
        most_tiles = 4 if call.target.vector_registers > 128 else 2  # whose sums a thread holds
        slices = max(-(-width // most_tiles), 1)
        self._settings = Attention("queries", causal, mask is not None, width, slices, form)

    def _grouped(self, x: Value) -> Value:
        x = x.grouped(self._heads)
        return x.permute(0, 1, 3, 2, 4) if self._is_folded else x

    def _by_query(self, x: Value) -> Value:
        return self._grouped(x if x.rank == 4 else x.unsqueeze(3)).unsqueeze(_KEY)

    def _by_key(self, x: Value) -> Value:
        return x.unsqueeze(2, 3)

    def _form_on_cpu(self, key: Value, value: Value) -> AttentionForm:
        """The backward pass takes the same, so that it finds the very scores of the forward one."""
        is_whole = all(x.attr.strides[3] == 1 for x in (key, value)) and key.shape[3] >= 16
        return "dots" if is_whole and self.shape[3] <= tiled.FEW_ROWS else "panels"

    def _alarms(self, *operands: Value) -> list[Value]:
        """For each head of the keys, a number that is finite only if all products of theirs are."""
        if not (self._is_gpu and self._settings.is_causal):
            return []
        squares: list[Value] = []
        for x in (x.widened().grouped(self._heads) for x in operands):
            alike = [n for n, other in enumerate(squares) if other.shape == x.shape]
            squares.append(x * x + squares.pop(alike[0]) if alike else x * x)
        totals = [self._call.reduce("sum", x, [2, 3, 4]) for x in squares]
        return [self._call.materialize(functools.reduce(Value.__add__, totals)).unsqueeze(5)]

    def _parts(self, form: AttentionForm, cost: int) -> int:
        """Among how many workgroups the passing rows are shared out. Their results together are no
        larger than the operands, unless a thread's loops would be too long for the device."""
        if not self._is_gpu:
            return 1
        batch, heads, members, queries, keys, _ = self.shape
        own, passing, turns = (keys, queries, members) if form == "keys" else (queries, keys, 1)
        target, (width, slices) = self._call.target, self._settings[3:5]
        groups = batch * heads * (members // turns) * _tiles(own) * slices
        busy = smaller(2 * target.multiprocessors // groups, passing // larger(own, _LEAST_SHARE))
        passes = turns * cost * (96 * width + 64 * -(-width // slices) + 48)  # for each tile
        require(2 * passes < target.most_passes, "it has too many heads in a group")
        most_pairs = target.most_passes // (2 * passes)  # a share is whole tiles of either height
        return larger(busy, (_tiles(passing) - 1) // (2 * most_pairs) + 1)

    def _launch(
        self, op: str, form: AttentionForm, operands: list[Value], outs: list[Value], parts: int = 1
    ) -> None:
        arguments = self._scale, *operands, *self._dropout
        node = Value(
            op, self._scale.dtype, self.shape, arguments, self._settings._replace(form=form)
        )
        self._call.whole_kernel(node, [_KEY], outs, parts)

    def _shares_of(self, results: list[Value], parts: int) -> tuple[list[Value], list[Value]]:
        """Memory for all parts of each, and that of the first part."""
        shares = [self._call.temporary("f32", (parts, *x.shape)) for x in results]
        return shares, [x.narrow(0, 0, 1).squeeze([0]) for x in shares]

    def forward(self, query: Value, key: Value, value: Value) -> tuple[Value, Value]:
        call, watched = self._call, (key, value) if self._dropout else (value,)
        output, logsumexp = call.result(0, query.shape), call.result(1, query.shape[:3])
        form: AttentionForm = "queries" if self._is_gpu else self._form_on_cpu(key, value)
        operands = [self._by_query(query), self._by_key(key), self._by_key(value), *self._masks]
        operands += self._alarms(*watched)
        if (parts := self._parts(form, 1)) == 1:
            self._launch("attention", form, operands, [*map(self._by_query, (output, logsumexp))])
            return output, logsumexp
        (outputs, sums), firsts = self._shares_of([output, logsumexp], parts)
        self._launch("attention", form, operands, [*map(self._by_query, firsts)], parts)
        _, weights, total = _weights_of_parts(call, sums.unsqueeze(4).expand(outputs.shape))
        mixed = call.reduce("sum", outputs * weights, [0], order=[1, 2, 3, 4, 0])
        call.write(output, (mixed / total).squeeze([0]))
        base, _, total = _weights_of_parts(call, sums)
        call.write(logsumexp, (base + f.log(total)).squeeze([0]))
        return output, logsumexp

    def backward(self, grad: Value, query: Value, key: Value, value: Value, *saved: Value) -> Any:
        call, (output, logsumexp) = self._call, saved
        fits = grad.shape == output.shape == query.shape and logsumexp.shape == query.shape[:3]
        require(fits and logsumexp.dtype == query.widened().dtype, _MISFIT)
        level = call.materialize(call.reduce("sum", grad.widened() * output.widened(), [3]))
        results = [call.result(i, x.shape) for i, x in enumerate((query, key, value))]
        operands = [self._by_query(query), self._by_key(key), self._by_key(value)]
        operands += [*map(self._by_query, (grad, logsumexp, level)), *self._masks]
        operands += self._alarms(query, grad, key, value)
        if not self._is_gpu:
            if query.dtype != level.dtype:  # it adds to that one, block by block
                results[0] = call.temporary(level.dtype, query.shape)
            outs = [self._by_query(results[0]), *map(self._by_key, results[1:])]
            self._launch("attention_backward", self._form_on_cpu(key, value), operands, outs)
            return tuple(results)
        self._gradients("queries", operands, results[:1])
        self._gradients("keys", operands, results[1:])
        return tuple(results)

    def _gradients(self, form: AttentionForm, operands: list[Value], results: list[Value]) -> None:
        parts, placed = self._parts(form, 2), self._by_key if form == "keys" else self._by_query
        if parts == 1:
            return self._launch("attention_backward", form, operands, [*map(placed, results)])
        shares, firsts = self._shares_of(results, parts)
        self._launch("attention_backward", form, operands, [*map(placed, firsts)], parts)
        for result, total in zip(
            results, self._call.reduce_together("sum", shares, [0]), strict=True
        ):
            self._call.write(result, total.squeeze([0]))


def _weights_of_parts(call: Call, sums: Value) -> tuple[Value, Value, Value]:
    """From their logsumexps: a base, the weights over that, and their total, or 1 for no key."""
    order = [*range(1, sums.rank), 0]
    top = call.reduce("max", sums, [0], order=order)
    base = where(top.eq(-math.inf), 0, top)
    weights = f.exp(sums - base)
    total = call.reduce("sum", weights, [0], order=order)
    return base, weights, where(total.eq(0), 1, total)


def _scale(call: Call, query: Value, scale: Value | None) -> Value:
    work = query.widened().dtype
    return call.number(query.shape[-1] ** -0.5, work) if scale is None else scale.to(work)


@gpu_rule(_NAME, beats_native=_beats_native, constants={"dropout_p": None})
def _attention(
    call: Call, query: Value, key: Value, value: Value, _: float, causal: bool, **options: Any
) -> tuple[Value, ...]:
    settings = causal, _scale(call, query, options.get("scale")), options.get("attn_mask")
    if not _has_kernels(call, query, key, value) or _would_waste_tiles(call, query, key):
        return unfused_attention.forward(call, query, key, value, *settings)
    return _Kernels(call, query, key, *settings).forward(query, key, value)


@gpu_rule(
    f"{_NAME}_backward",
    beats_native=lambda target, grad, *operands: _beats_native(target, *operands),
    constants={"dropout_p": None},
)
def _attention_backward(call: Call, *arguments: Any, **options: Any) -> Any:
    grad, query, key, value, *saved, _, causal = arguments
    settings = causal, _scale(call, query, options.get("scale")), options.get("attn_mask")
    if not _has_kernels(call, query, key, value):
        return unfused_attention.backward(call, [key, value, query, grad, *saved], *settings)
    return _Kernels(call, query, key, *settings).backward(grad, query, key, value, *saved)


def _with_dropout(call: Call, query: Value, key: Value, value: Value, *settings: Any) -> _Kernels:
    mask, causal, scale, *dropout = settings
    require(_has_kernels(call, query, key, value), _MISFIT)
    call.takes_any_scalars = True  # the threshold need not fit the result's dtype
    return _Kernels(call, query, key, causal, _scale(call, query, scale), mask, *dropout)


@gpu_rule("dropout_attention", exact_probe=True)
def _dropout_attention(call: Call, *arguments: Any) -> tuple[Value, Value]:
    return _with_dropout(call, *arguments).forward(*arguments[:3])


@gpu_rule("dropout_attention_backward", exact_probe=True)
def _dropout_attention_backward(call: Call, *arguments: Any) -> Any:
    return _with_dropout(call, *arguments[1:4], *arguments[6:]).backward(*arguments[:6])

"""What the GPU's flash attention kernels share.

The iteration space is (batch, head of the keys, head within its group, query, key, channel). A
workgroup has a tile of its own rows, which are queries or keys, and a slice of the results'
channels. The rows of the other kind pass by, or one part of them.

Causal attention skips every masked tile, unless its alarm says that an operand is not finite. Then
it multiplies by zero all that torch does, so that NaN spreads as far.
"""

import functools
import math
from collections.abc import Callable

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.gpu.builders import GpuBuilder
from eagerbackend._codegen.gpu.loops import GpuLoopNest
from eagerbackend._codegen.loops import Point
from eagerbackend._codegen.mathlib import exponential
from eagerbackend._codegen.mathlib.floats import is_finite
from eagerbackend._core import contraction, dropout
from eagerbackend._core.dtypes import HALVES
from eagerbackend._core.kernel import GPU_ATTENTION_TILE, TORCH_KEY_BLOCK, Kernel, attention_rows

BATCH, HEAD, MEMBER, QUERY, KEY, CHANNEL = range(6)

_SHARE = 2 * GPU_ATTENTION_TILE  # a part has a multiple, the same with matrix units as without

Pair = tuple[Reg, Reg]  # a query and a key


class Attention(GpuLoopNest):
    """`width` counts the tiles of channels in a head, and `own_width` those in a slice."""

    def __init__(self, kernel: Kernel, code: GpuBuilder) -> None:
        super().__init__(kernel, code)
        assert kernel.contraction is not None
        self.settings: contraction.Attention = kernel.contraction.attr
        settings, (scale, *arguments) = self.settings, kernel.contraction.args
        self._numbers = [scale, *(arguments[-2:] if settings.dropout else ())]
        self.inputs = [kernel.nodes[n].attr for n in arguments if kernel.nodes[n].op == "load"]
        self._draws = self.inputs.pop() if settings.dropout else None
        self._alarm = self.inputs.pop() if settings.is_causal else None
        self._mask = self.inputs.pop() if settings.has_mask else None
        self.outputs = [store.access for store in kernel.stores]
        self.tile_rows, self.dim = attention_rows(kernel), KEY if settings.form == "keys" else QUERY
        self.width, self.own_width = settings.width, -(-settings.width // settings.slices)

    def begin(self, group: Reg) -> None:
        """Finds the workgroup's `head`, its `first` row and `channel`, and the `bounds` of what
        passes. Those with the most work in causal attention come first."""
        self.evaluate(self._numbers, top := Point())
        self._scale, *self._dropout = (top.values[node] for node in self._numbers)
        slices, rows = self.settings.slices, self.tile_rows
        self.channel, group = (
            group % slices * (self.own_width * GPU_ATTENTION_TILE),
            group // slices,
        )
        self._part = group.like(0)
        if self.kernel.split:
            self._part, group = group % self.parts, group // self.parts
        down = (self.sizes[self.dim] + (rows - 1)) // rows
        heads = self.unravel(group // down, range(MEMBER + (self.dim == QUERY)))
        self.head = Point(dict.fromkeys(range(6), group.like(0)) | heads)
        self.first = (down - 1 - group % down if self.dim == QUERY else group % down) * rows
        begin, end = self._passing()
        if self.kernel.split:
            passing = self.sizes[QUERY + KEY - self.dim]
            share = (passing - 1) // self.parts // _SHARE * _SHARE + _SHARE
            start = self._part * share
            begin, end = start.at_least(begin), (start + share).at_most(end)
        self.bounds = begin, end

    def _passing(self) -> tuple[Reg, Reg]:
        """Torch skips whole blocks of keys, and with dropout nothing."""
        begin, end = self.first.like(0), self.sizes[QUERY + KEY - self.dim]
        if self._alarm is None:
            return begin, end
        alarm = self.code.load(self.buffer_of(self._alarm), self.position(self._alarm, self.head))
        torchs = 1 << 30 if self.settings.dropout else TORCH_KEY_BLOCK
        block = is_finite(alarm).pick(self.tile_rows, begin.like(torchs))
        if self.dim == KEY:
            return self.first & -block, end
        return begin, ((self.first | (block - 1)) + 1).at_most(end)

    def is_inside(self, coordinates: dict[int, Reg]) -> Reg:
        return functools.reduce(Reg.__and__, (at < self.sizes[d] for d, at in coordinates.items()))

    def read_bits(self, access: int, point: Point, at: dict[int, Reg], shift: Reg | int = 0) -> Reg:
        """Any, outside the operand. There is no branch, so that several loads can be under way."""
        position = self.is_inside(at).pick(self.position(access, point.inside(at)) + shift, 0)
        return self.code.load(self.buffer_of(access), position)

    def read_element(self, access: int, point: Point, at: dict[int, Reg]) -> Reg:
        """Zero outside the operand."""
        value, dtype = self.read_bits(access, point, at), self.dtype_of(access)
        value = self.apply(f"widen_{dtype}", [value], "f32") if dtype in HALVES else value
        return self.is_inside(at).pick(value, 0.0)

    def write_element(self, access: int, at: dict[int, Reg], value: Reg) -> None:
        """The results of parts follow one another."""
        dtype, position = self.dtype_of(access), self.position(access, self.head.inside(at))
        position += self._part * self.count([*range(MEMBER + (self.dim == QUERY)), *at])
        value = self.apply(f"round_to_{dtype}", [value], "i16") if dtype in HALVES else value
        self.code.either(
            self.is_inside(at), lambda: self.code.store(self.buffer_of(access), position, value)
        )

    def write_logsumexp(self, query: Reg, leads: Reg, top: Reg, total: Reg) -> None:
        """For a query that sees no key it is 0, as in torch. A part leaves it at -inf."""
        is_empty = top.eq(-math.inf) & total.eq(0.0)
        nothing = -math.inf if self.kernel.split else 0.0
        logsumexp = is_empty.pick(nothing, top + exponential.log(is_empty.pick(1.0, total)))
        place = {QUERY: (leads & self.channel.eq(0)).pick(query, self.sizes[QUERY])}
        self.write_element(self.outputs[1], place, logsumexp)

    def score(self, product: Reg, point: Point, query: Reg, key: Reg) -> Reg:
        """With dropout torch adds its causal mask, so that a NaN stays."""
        score, last = product * self._scale, self.sizes[KEY] - 1
        if self._mask is not None:
            score += self.read_element(self._mask, point, {QUERY: query, KEY: key})
        if self.settings.is_causal and self.settings.dropout:
            score = (key <= query).pick(score, score - math.inf)
        elif self.settings.is_causal:
            last = last.at_most(query)
        return (key <= last).pick(score, -math.inf)

    def after_dropout(self, point: Point, pair: Pair, *values: Reg) -> list[Reg]:
        if self._draws is None:
            return list(values)
        (query, key), (threshold, factor) = pair, self._dropout
        if self.settings.dropout == "seeds":
            seed = self.read_bits(self._draws, point, {QUERY: query})
            is_kept = dropout.level(seed, key.to("i32")) < threshold
        else:
            word = self.read_bits(self._draws, point, {QUERY: query, KEY: key}, key >> 5)
            is_kept = (word >> (key.to("i32") & 31) & 1).ne(0)
        return [value * is_kept.pick(factor, 0.0) for value in values]

    def terms(
        self, product: Reg, pull: Reg, point: Point, pair: Pair, exp: Callable[[Reg], Reg]
    ) -> tuple[Reg, Reg]:
        """The weight of a query and a key, and the gradient of their `product`. `pull` is the
        product of the output's gradient and the value."""
        (query, key), score = pair, self.score(product, point, *pair)
        base, mean = (self.read_element(x, point, {QUERY: query}) for x in self.inputs[4:])
        weight = exp(score - base)
        weight = weight if self.settings.dropout else score.eq(-math.inf).pick(0.0, weight)
        kept, pull = self.after_dropout(point, pair, weight, pull)
        exists = self.is_inside({QUERY: query, KEY: key})
        return exists.pick(kept, 0.0), exists.pick(weight * (pull - mean) * self._scale, 0.0)

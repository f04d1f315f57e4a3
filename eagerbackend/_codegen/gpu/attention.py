"""What the GPU's flash attention kernels share.

The iteration space is (batch, head of the keys, head within its group, query, key, channel).
The node's `attr` says whose tiles the workgroups take, whether it is causal and has a mask, and how
many tiles of channels there are. Causal attention skips the blocks of keys that torch skips.
"""

import functools
import math
from collections.abc import Callable

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.gpu.builders import GpuBuilder
from eagerbackend._codegen.gpu.loops import GpuLoopNest
from eagerbackend._codegen.loops import Point
from eagerbackend._core.dtypes import HALVES
from eagerbackend._core.kernel import TORCH_KEY_BLOCK, Kernel, attention_rows

BATCH, HEAD, MEMBER, QUERY, KEY, CHANNEL = range(6)


class Attention(GpuLoopNest):
    """The node's arguments are as on the CPU."""

    def __init__(self, kernel: Kernel, code: GpuBuilder) -> None:
        super().__init__(kernel, code)
        assert kernel.contraction is not None
        self.form, self._is_causal, has_mask, self.width = kernel.contraction.attr
        self._scale_node, *loads = kernel.contraction.args
        self.inputs = [kernel.nodes[node].attr for node in loads]
        self._mask = self.inputs.pop() if has_mask else None
        self.outputs = [store.access for store in kernel.stores]
        self.tile_rows = attention_rows(kernel)

    def place(self, group: Reg, dim: int) -> tuple[Point, Reg]:
        """The workgroup's head, and the first of its rows along `dim`. Those with the most work in
        causal attention come first."""
        self.evaluate([self._scale_node], top := Point())
        self._scale = top.values[self._scale_node]
        down = (self.sizes[dim] + (self.tile_rows - 1)) // self.tile_rows
        heads = self.unravel(group // down, range(MEMBER + (dim == QUERY)))
        tile = down - 1 - group % down if dim == QUERY else group % down
        return Point(dict.fromkeys(range(6), group.like(0)) | heads), tile * self.tile_rows

    def is_inside(self, coordinates: dict[int, Reg]) -> Reg:
        return functools.reduce(Reg.__and__, (at < self.sizes[d] for d, at in coordinates.items()))

    def read_element(self, access: int, point: Point, coordinates: dict[int, Reg]) -> Reg:
        """Zero outside the operand. There is no branch, so that several loads can be under way."""
        exists, dtype = self.is_inside(coordinates), self.dtype_of(access)
        position = exists.pick(self.position(access, point.inside(coordinates)), 0)
        value = self.code.load(self.buffer_of(access), position)
        value = self.apply(f"widen_{dtype}", [value], "f32") if dtype in HALVES else value
        return exists.pick(value, 0.0)

    def write_element(self, access: int, point: Point, at: dict[int, Reg], value: Reg) -> None:
        dtype, position = self.dtype_of(access), self.position(access, point.inside(at))
        value = self.apply(f"round_to_{dtype}", [value], "i16") if dtype in HALVES else value
        self.code.either(
            self.is_inside(at), lambda: self.code.store(self.buffer_of(access), position, value)
        )

    def score(self, product: Reg, point: Point, query: Reg, key: Reg) -> Reg:
        score, last = product * self._scale, self.sizes[KEY] - 1
        if self._mask is not None:
            score += self.read_element(self._mask, point, {QUERY: query, KEY: key})
        return (key <= (last.at_most(query) if self._is_causal else last)).pick(score, -math.inf)

    def terms(
        self,
        product: Reg,
        pull: Reg,
        point: Point,
        pair: tuple[Reg, Reg],
        exp: Callable[[Reg], Reg],
    ) -> tuple[Reg, Reg]:
        """The weight of a query and a key, and the gradient of their `product`. `pull` is the
        product of the output's gradient and the value."""
        (query, key), score = pair, self.score(product, point, *pair)
        base, mean = (self.read_element(x, point, {QUERY: query}) for x in self.inputs[4:])
        weight = score.eq(-math.inf).pick(0.0, exp(score - base))
        exists = self.is_inside({QUERY: query, KEY: key})
        return exists.pick(weight, 0.0), exists.pick(weight * (pull - mean) * self._scale, 0.0)

    def key_limit(self, query: Reg) -> Reg:
        keys = self.sizes[KEY]
        return ((query | (TORCH_KEY_BLOCK - 1)) + 1).at_most(keys) if self._is_causal else keys

    def earliest_query(self, key: Reg) -> Reg:
        return key & -TORCH_KEY_BLOCK if self._is_causal else key.like(0)

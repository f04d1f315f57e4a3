"""Lists the steps of a cluster's ops, in their sizes, with operands and scalars numbered across
them."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from eagerbackend._core.dtypes import ITEMSIZE
from eagerbackend._core.kernel import Node
from eagerbackend._core.sizes import substitution
from eagerbackend._ir.recipe import Op, Recipe
from eagerbackend._ir.step import IndexMap, Step, is_memory
from eagerbackend._schedule.layouts import Image, lowered_again


class Flattened:
    """`images` are the cells that are turned."""

    def __init__(self, ops: Sequence[Op], cell_count: int, images: dict[int, Image]) -> None:
        self.steps: list[Step] = []
        self.names: list[str] = []
        self.numbers: list[Any] = []
        self.fresh: dict[int, int] = {}
        self.filled: set[int] = set()  # steps that write the whole of a new result
        self.prepared: dict[int, int] = {}
        self.optional: set[int] = set()  # those of them that kernels can do without
        self.weights: set[int] = set()
        self._temporaries = itertools.count(cell_count)
        self._first_scalar, self._scalar_count = 0, sum(len(op.scalars) for op in ops)
        for op in ops:
            recipe, actual = op.recipe, substitution(op.inputs)
            made = ((op.slots[o], recipe.layouts[o].with_sizes(actual)) for o in recipe.created)
            self.fresh |= {slot: layout.nbytes for slot, layout in made}
            if images.keys().isdisjoint(op.slots):
                self._add(recipe, op.slots, op.offsets, actual)
            else:
                self._add_turned(op, images)
            self._first_scalar += len(op.scalars)

    def add_temporary(self, nbytes: int) -> int:
        operand = next(self._temporaries)
        self.fresh[operand] = nbytes
        return operand

    def _add_turned(self, op: Op, images: dict[int, Image]) -> None:
        recipe, offsets, direct = lowered_again(op, images)
        copied = (slot for slot in dict.fromkeys(op.slots) if slot in images.keys() - direct)
        upright = {slot: self.add_temporary(images[slot].nbytes) for slot in copied}

        def copy(operands: Sequence[int], *, turns: bool) -> None:
            for slot in sorted(upright.keys() & {op.slots[operand] for operand in operands}):
                self.steps.append(images[slot].copy(upright[slot], slot, turns=turns))
                self.names.append(recipe.name)

        copy([*recipe.read, *recipe.mutated], turns=False)
        self._add(recipe, [upright.get(slot, slot) for slot in op.slots], offsets, lambda n: n)
        copy(recipe.written, turns=True)

    def _add(
        self,
        recipe: Recipe,
        cells: Sequence[int],
        offsets: Sequence[int],
        actual: Callable[[Any], Any],
    ) -> None:
        slots, shifts = dict(enumerate(cells)), dict(enumerate(offsets))
        slots |= {o: self.add_temporary(actual(n)) for o, n in recipe.temporaries.items()}
        self.prepared |= {slots[copy]: slots[source] for copy, source in recipe.prepared.items()}
        self.weights.update(slots[operand] for operand in recipe.weights)
        itemsizes = [layout.dtype.itemsize for layout in recipe.layouts]
        first_number = self._scalar_count + len(self.numbers)

        def place(access: IndexMap) -> IndexMap:
            operand = slots[access.operand] if is_memory(access) else access.operand
            offset = actual(access.offset)
            if access.operand in shifts:
                each = itemsizes[access.operand] // ITEMSIZE[access.dtype]  # two, if complex
                offset += shifts[access.operand] * each
            return IndexMap(operand, access.dtype, offset, tuple(map(actual, access.strides)))

        def slot(node: Node) -> Node:
            if node.op != "scalar":
                return node
            given = node.attr >= 0
            return node._replace(
                attr=self._first_scalar + node.attr if given else first_number - node.attr - 1
            )

        if len(recipe.steps) == 1 and recipe.created:
            self.filled.add(len(self.steps))
        for sizes, reduced, parts, nodes, writes in recipe.steps:
            space = tuple(map(actual, sizes)), reduced, actual(parts)
            self.steps.append(Step(*space, tuple(map(slot, nodes)), writes).with_maps(place))
            self.names.append(recipe.name)
        self.numbers += map(actual, recipe.numbers)

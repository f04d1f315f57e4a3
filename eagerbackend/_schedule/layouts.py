"""Stores images that no tensor will see with their channels last, as convolutions want them.

Such a cell is *turned*. An op that uses one has its rule lowered again, for the strides that its
view has there. Which cells are turned depends only on the structure of the ops.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from eagerbackend._core.dtypes import TORCH_NAMES
from eagerbackend._core.errors import NoKernel
from eagerbackend._core.sizes import hints, substitution
from eagerbackend._ir.recipe import Layout, Op, Recipe
from eagerbackend._ir.step import IndexMap, Step, copy_step

_SHORT_NAMES = {f"torch.{name}": short for short, name in TORCH_NAMES.items()}


class Turned(NamedTuple):
    """A cell that is this `operand` of the op at position `creator`."""

    slot: int
    creator: int
    operand: int


class Image(NamedTuple):
    """The sizes of a turned cell. Torch sees (batch, channels, pixels)."""

    batch: int
    channels: int
    pixels: int
    dtype: Any

    @staticmethod
    def of(creator: Op, operand: int) -> "Image":
        layout = creator.recipe.layouts[operand]
        batch, channels, *sides = map(substitution(creator.inputs), layout.shape)
        return Image(batch, channels, math.prod(sides), layout.dtype)

    @property
    def nbytes(self) -> int:
        return self.batch * self.channels * self.pixels * self.dtype.itemsize

    def view(self, layout: Layout, offset: int) -> tuple[Layout, int] | None:
        """Where the elements of one of torch's views lie, if strides can say that."""
        if layout.dtype.itemsize != self.dtype.itemsize:
            return None
        each = self.channels * self.pixels
        channel, pixel = divmod(offset % each, self.pixels)
        first, strides = offset - offset % each + pixel * self.channels + channel, []
        for size, stride in zip(layout.shape, layout.strides, strict=True):
            if size == 1 or stride % each == 0:
                strides.append(stride)
            elif stride % self.pixels == 0:
                strides.append(1 if stride == self.pixels else stride // self.pixels)
                channel += (size - 1) * strides[-1]
            else:
                strides.append(stride * self.channels)
                pixel += (size - 1) * stride
        is_inside = channel < self.channels and pixel < self.pixels
        return (layout._replace(strides=tuple(strides)), first) if is_inside else None

    def copy(self, upright: int, turned: int, *, turns: bool) -> Step:
        """Between two operands that hold it."""
        dtype, each = _SHORT_NAMES[str(self.dtype)], self.channels * self.pixels
        seen = IndexMap(upright, dtype, 0, (each, self.pixels, 1))
        stored = IndexMap(turned, dtype, 0, (each, 1, self.channels))
        step = copy_step(self[:3], *((seen, stored) if turns else (stored, seen)))
        return step.reordered(step.writes[0].index_map.memory_order)


def _is_upright(layout: Layout) -> bool:
    """Whether it is an image whose dimensions lie in memory in their order."""
    shape, strides = hints(layout.shape), hints(layout.strides)
    long = [stride for size, stride in zip(shape, strides, strict=True) if size > 1]
    is_image = 3 <= len(shape) <= 5 and min(shape[0] + 1, shape[1], math.prod(shape[2:])) > 1
    return is_image and long == sorted(long, reverse=True) and long[-1] > 0


def chosen(ops: Sequence[Op], live: Sequence[int], alive: Sequence[bool]) -> dict[int, Turned]:
    """By slot: those that a convolution wants turned, and those that other ops tie to them."""
    wanted = [ops[p].slots[operand] for p in live for operand in ops[p].recipe.channels_last]
    candidates = _candidates(ops, live, alive) if wanted else {}
    ties: dict[int, list[int]] = defaultdict(list)
    for recipe, slots, *_ in (ops[p] for p in live if candidates and not ops[p].recipe.is_heavy):
        own = [
            slot
            for slot, layout in zip(slots, recipe.layouts, strict=True)
            if slot in candidates and _is_upright(layout)
            if len(layout.shape) == len(_layout_of(ops, candidates[slot]).shape)
        ]
        for slot in own:
            ties[slot] += own
    found = {}
    for slot in wanted:
        if slot in candidates and slot not in found:
            found[slot] = candidates[slot]
            wanted += ties[slot]
    return found


def _layout_of(ops: Sequence[Op], cell: Turned) -> Layout:
    return ops[cell.creator].recipe.layouts[cell.operand]


def _candidates(ops: Sequence[Op], live: Iterable[int], alive: Sequence[bool]) -> dict[int, Turned]:
    found: dict[int, Turned] = {}
    for position in live:
        recipe, slots = ops[position][:2]
        for operand in recipe.created:
            if not alive[slots[operand]] and _is_upright(recipe.layouts[operand]):
                found[slots[operand]] = Turned(slots[operand], position, operand)
        for slot in slots if recipe.lower is None else ():
            found.pop(slot, None)
    return found


def lowered_again(op: Op, images: dict[int, Image]) -> tuple[Recipe, Sequence[int], set[int]]:
    """An op's recipe in its own sizes, its offsets, and those of the turned cells that it uses
    where they lie. It needs upright copies of the others."""
    assert op.recipe.lower is not None
    layouts = [layout.with_sizes(substitution(op.inputs)) for layout in op.recipe.layouts]
    views = list(zip(layouts, op.offsets, strict=True))
    moved = {o: images[s].view(*views[o]) for o, s in enumerate(op.slots) if s in images}
    direct = {op.slots[o] for o in moved} - {op.slots[o] for o, view in moved.items() if not view}
    views = [(op.slots[o] in direct and moved[o]) or view for o, view in enumerate(views)]
    try:
        recipe = op.recipe.lower([layout for layout, _ in views], op.inputs)
    except NoKernel:
        return op.recipe.lower(layouts, op.inputs), op.offsets, set()
    return recipe, [offset for _, offset in views], direct

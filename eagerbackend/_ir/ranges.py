"""The least and the greatest integer that pending ops can write, found without running them."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from eagerbackend._core.dtypes import FLOATS, finite_range
from eagerbackend._core.kernel import Node
from eagerbackend._core.sizes import substitution
from eagerbackend._ir.recipe import Op, Recipe
from eagerbackend._ir.step import IndexMap, Step

_MOST_ANSWERS = 4


class Range(NamedTuple):
    """Both ends belong to it."""

    low: Any
    high: Any

    @property
    def is_one_value(self) -> bool:
        return bool(self.low == self.high)


def _hull(*ranges: Range) -> Range:
    return Range(min(x.low for x in ranges), max(x.high for x in ranges))


def _at_corners(function: Callable[..., Any]) -> Callable[..., Range]:
    """For a function that is monotonic in each argument."""

    def apply(*ranges: Range) -> Range:
        values = [*itertools.starmap(function, itertools.product(*ranges))]
        return Range(min(values), max(values))

    return apply


def _equal(a: Range, b: Range) -> Range:
    return Range(a == b and a.is_one_value, a.low <= b.high and b.low <= a.high)


def _quotient(a: Range, b: Range) -> Range | None:
    truncated = _at_corners(lambda x, y: x // y if x >= 0 else -(-x // y))
    return truncated(a, b) if b.low > 0 else None


_negation = _at_corners(operator.not_)
_ON_INTEGERS: dict[str, Callable[..., Range | None]] = {
    name: _at_corners(getattr(operator, name)) for name in ("add", "sub", "mul", "lt", "le")
} | {"eq": _equal, "ne": lambda a, b: _negation(_equal(a, b)), "quotient": _quotient}
_ON_BOOLS = {name: _at_corners(getattr(operator, f"__{name}__")) for name in ("and", "or", "xor")}
_ON_BOOLS["not"] = _negation


def range_after(ops: Sequence[Op], slot: Any, dtype: str) -> Range:
    """Of all elements of a cell, read as `dtype`. Nothing is assumed of what precedes `ops`."""
    known: dict[tuple[int, Any, str], Range] = {}

    def before(end: int, slot: Any, dtype: str) -> Range:
        if (end, slot, dtype) not in known:
            known[end, slot, dtype] = written_last(end, slot, dtype)
        return known[end, slot, dtype]

    def written_last(end: int, slot: Any, dtype: str) -> Range:
        for position in reversed(range(end)):
            op = ops[position]
            if slot in op.slots and any(op.slots[i] == slot for i in op.recipe.written):
                break
        else:
            return Range(*finite_range(dtype))
        firsts = tuple(map(op.slots.index, op.slots))
        outcome = _outcome(op.slots.index(slot), dtype, op.recipe, firsts, op.inputs, *op.scalars)
        return outcome(lambda operand, dtype: before(position, op.slots[operand], dtype))

    return before(len(ops), slot, dtype)


@functools.lru_cache(maxsize=1024, typed=True)
def _outcome(
    operand: int,
    dtype: str,
    recipe: Recipe,
    firsts: tuple[int, ...],
    inputs: tuple[int, ...],
    *scalars: Any,
) -> Callable[[Callable[[int, str], Range]], Range]:
    """What one op leaves in an operand. A repeated step asks again, so the last answers are
    kept, each with the ranges of the operands that it rests on.

    `firsts` has, for each operand, the first one in the same cell. No cell is kept alive.
    """
    op = Op(recipe, firsts, inputs, scalars)
    answers: list[tuple[dict[tuple[int, str], Range], Range]] = []

    def find(given: Callable[[int, str], Range]) -> Range:
        nonlocal answers
        for asked, found in answers:
            if all(given(*key) == used for key, used in asked.items()):
                return found
        asked = {}
        analysis = _Analysis(op, lambda *key: asked.setdefault(key, given(*key)))
        written = (i for i in recipe.written if firsts[i] == operand)
        found = _hull(*(analysis.held(len(recipe.steps), i, dtype) for i in written))
        answers = [(asked, found), *answers][:_MOST_ANSWERS]
        return found

    return find


class _Analysis:
    """Of one op. `given` is the range of an operand before it."""

    def __init__(self, op: Op, given: Callable[[int, str], Range]) -> None:
        self._op, self._given, self._actual = op, given, substitution(op.inputs)
        self._steps: Sequence[Step] = op.recipe.steps
        self._known: dict[tuple[int, int], Range] = {}

    def held(self, end: int, operand: int, dtype: str) -> Range:
        """What an operand or a temporary may hold after the first `end` steps."""
        anything, recipe = Range(*finite_range(dtype)), self._op.recipe
        if recipe.is_library_call:
            return anything
        is_new = operand in recipe.created or operand in recipe.temporaries
        ranges = [] if is_new else [self._given(operand, dtype)]
        for number, step in enumerate(self._steps[:end]):
            for write in (w for w in step.writes if self._is_shared(w.operand, operand)):
                is_plain = write.index_map.dtype == dtype and not write.accumulate
                ranges.append(self._range(number, write.value) if is_plain else anything)
        return _hull(*ranges) if ranges else anything

    def _is_shared(self, first: int, second: int) -> bool:
        if {first, second} & self._op.recipe.temporaries.keys():
            return first == second
        return self._op.slots[first] == self._op.slots[second]

    def _range(self, step: int, position: int) -> Range:
        if (step, position) not in self._known:
            node = self._steps[step].nodes[position]
            anything = Range(*finite_range(node.dtype))
            has_floats = any(self._steps[step].nodes[i].dtype in FLOATS for i in node.args)
            found = None if has_floats or node.dtype in FLOATS else self._computed(step, node)
            is_whole = found is not None and _hull(found, anything) == anything  # or it wraps round
            self._known[step, position] = found if found and is_whole else anything
        return self._known[step, position]

    def _computed(self, step: int, node: Node) -> Range | None:
        if node.op == "load":
            return self.held(step, node.attr.operand, node.dtype)
        if node.op == "index":
            return self._positions(self._steps[step], node.attr)
        if node.op == "const":
            value = node.attr == "True" if node.dtype == "bool" else int(node.attr)
            return Range(value, value)
        if node.op == "scalar":
            numbers = (*self._op.scalars, *reversed(self._op.recipe.numbers))
            value = self._actual(numbers[node.attr])
            return None if isinstance(value, float) else Range(value, value)
        if node.op == "cast" or (node.op == "reduce" and node.attr in ("min", "max")):
            return self._range(step, node.args[0])
        if node.op == "where":
            return self._either(step, *node.args)
        if node.op == "sub" and (rest := self._remainder(step, *node.args)):
            return rest
        function = _ON_INTEGERS.get(node.op) or (node.dtype == "bool" and _ON_BOOLS.get(node.op))
        return function(*(self._range(step, i) for i in node.args)) if function else None

    def _positions(self, step: Step, access: IndexMap) -> Range:
        actual, offset = self._actual, self._actual(access.offset)
        dims = zip(step.sizes, access.strides, strict=True)
        moves = [(actual(size) - 1) * actual(stride) for size, stride in dims]
        return Range(*(offset + sum(end(move, 0) for move in moves) for end in (min, max)))

    def _taken(self, step: int, position: int) -> int:
        """The node itself, or for a choice that is certain, the node that it takes."""
        node = self._steps[step].nodes[position]
        if node.op == "where" and (condition := self._range(step, node.args[0])).is_one_value:
            return self._taken(step, node.args[1 if condition.low else 2])
        return position

    def _either(self, step: int, condition: int, if_true: int, if_false: int) -> Range:
        test, a, b = (self._range(step, i) for i in (condition, if_true, if_false))
        if test.is_one_value:
            return a if test.low else b
        comparison = self._steps[step].nodes[condition]
        if comparison.op == "lt" and {*comparison.args} == {if_true, if_false}:
            return _at_corners(min if comparison.args[0] == if_true else max)(a, b)
        if if_false in self._steps[step].nodes[if_true].args and b.low < 0 <= b.high:
            # As in `where(x < 0, x + n, x)`, the sign of `x` may settle the choice.
            signs = (self._assuming(step, if_false, x) for x in ((b.low, -1), (0, b.high)))
            return _hull(*(x._either(step, condition, if_true, if_false) for x in signs))
        return _hull(a, b)

    def _assuming(self, step: int, position: int, ends: tuple[int, int]) -> "_Analysis":
        other = _Analysis(self._op, self._given)
        other._known = {key: x for key, x in self._known.items() if key < (step, position)}
        other._known[step, position] = Range(*ends)
        return other

    def _remainder(self, step: int, dividend: int, product: int) -> Range | None:
        """For ``a - quotient(a, b) * b``, whose two terms move together."""
        nodes = self._steps[step].nodes
        if nodes[product].op != "mul":
            return None
        whole, divisor = (self._taken(step, i) for i in nodes[product].args)
        terms = [self._taken(step, i) for i in nodes[whole].args]
        a, b = self._range(step, dividend), self._range(step, divisor)
        if nodes[whole].op != "quotient" or terms != [dividend, divisor] or b.low <= 0:
            return None
        return Range(max(min(a.low, 0), 1 - b.high), min(max(a.high, 0), b.high - 1))

"""Sizes as arguments.

Rules and planners compute with `Size` objects as they would with integers. Each has the value of
the call being traced, and remembers how it follows from the inputs. A comparison gives a plain
answer and leaves a *guard*. What they decided then holds for any inputs that pass those guards.

Sets and dicts find a size by its value, so two sizes that differ in the trace leave no guard there.
Code that needs them to differ must compare them.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

# The instructions of a `Formula`, by number. The last four are guards.
_OPERATIONS: tuple[Callable[[Any, Any], Any], ...] = (
    operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max,
    operator.eq, operator.ne, operator.lt, operator.le,
)  # fmt: skip
_ADD, _SUBTRACT, _MULTIPLY, _DIVIDE, _MODULO, _SMALLER, _LARGER = range(7)
_EQUAL, _UNEQUAL, _BELOW, _AT_MOST = range(7, 11)
_INPUT = -1
_UNBOUNDED = -math.inf


def _arithmetic(op: int, *, swap: bool = False) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        if type(other) is float:
            a, b = (other, int(self)) if swap else (int(self), other)
            return _OPERATIONS[op](a, b)
        if not isinstance(other, Size | int):
            return NotImplemented
        return self.guards.combine(op, *((other, self) if swap else (self, other)))

    return method


class Size:
    """Converting it to an `int` or a `float` pins it to its present value."""

    __slots__ = ("guards", "least", "left", "op", "right", "value")

    def __init__(self, guards: Guards, op: int, left: Any, right: Any, value: int) -> None:
        self.guards, self.op, self.left, self.right, self.value = guards, op, left, right, value
        self.least = _UNBOUNDED  # a lower bound, which spares most guards

    __add__, __radd__ = _arithmetic(_ADD), _arithmetic(_ADD, swap=True)
    __sub__, __rsub__ = _arithmetic(_SUBTRACT), _arithmetic(_SUBTRACT, swap=True)
    __mul__, __rmul__ = _arithmetic(_MULTIPLY), _arithmetic(_MULTIPLY, swap=True)
    __floordiv__, __rfloordiv__ = _arithmetic(_DIVIDE), _arithmetic(_DIVIDE, swap=True)
    __mod__, __rmod__ = _arithmetic(_MODULO), _arithmetic(_MODULO, swap=True)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __truediv__(self, other: Any) -> Any:
        return int(self) / other

    def __rtruediv__(self, other: Any) -> Any:
        return other / int(self)

    def __pow__(self, other: Any) -> Any:
        return int(self) ** other

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Size | int):
            return type(other) is float and math.isfinite(other) and int(self) == other
        if self is other or (type(other) is int and other < self.least):
            return self is other
        equal = self.value == hint(other)
        self.guards.note(_EQUAL if equal else _UNEQUAL, self, other)
        return equal

    def __lt__(self, other: Any) -> bool:
        return self.guards.is_below(self, other)

    def __gt__(self, other: Any) -> bool:
        return self.guards.is_below(other, self)

    def __le__(self, other: Any) -> bool:
        return not self.guards.is_below(other, self)

    def __ge__(self, other: Any) -> bool:
        return not self.guards.is_below(self, other)

    def __bool__(self) -> bool:
        return self != 0

    def __hash__(self) -> int:
        return hash(self.value)

    def __index__(self) -> int:
        self.guards.note(_EQUAL, self, self.value)
        return self.value

    def __repr__(self) -> str:
        return f"<{self.value}>"


def hint(size: Any) -> Any:
    """The value in the trace, with no guard: for choices that are right either way."""
    return size.value if type(size) is Size else size


def hints(sizes: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(map(hint, sizes))


def _combined(op: int, a: Any, b: Any) -> Any:
    traced = a if type(a) is Size else b
    return traced.guards.combine(op, a, b) if type(traced) is Size else _OPERATIONS[op](a, b)


def smaller(a: Any, b: Any) -> Any:
    """`min`, with no guard."""
    return _combined(_SMALLER, a, b)


def larger(a: Any, b: Any) -> Any:
    """`max`, with no guard."""
    return _combined(_LARGER, a, b)


def _operands_first(size: Size, done: Container[int]) -> Iterator[Size]:
    """The arithmetic behind a size that is not `done`, by id, which the caller keeps up to date.
    A sum of many sizes is too deep to recurse into."""
    waiting = [size]
    while waiting:
        top = waiting[-1]
        for operand in top.left, top.right:
            if type(operand) is Size and operand.op != _INPUT and id(operand) not in done:
                waiting.append(operand)
                break
        else:
            yield waiting.pop()


def substitution(inputs: Sequence[Any]) -> Callable[[Any], Any]:
    """What gives a size of some trace for other inputs, which may be sizes of another trace."""
    done: dict[int, Any] = {}

    def substitute(size: Any) -> Any:
        if type(size) is not Size:
            return size
        if size.op == _INPUT:
            return inputs[size.left]
        if id(size) not in done:
            for one in _operands_first(size, done):
                done[id(one)] = _combined(one.op, substitute(one.left), substitute(one.right))
        return done[id(size)]

    return substitute


def _identity(size: Any) -> Any:
    return (id(size),) if type(size) is Size else size


def _least(size: Any) -> float:
    return size.least if type(size) is Size else size


class Guards:
    """One trace: its inputs, and what has been assumed of them."""

    def __init__(self) -> None:
        self._input_count = 0
        self._by_value: dict[tuple[str, int], Size] = {}
        self._sizes: dict[tuple[Any, ...], Size] = {}
        self._assumed: dict[tuple[Any, ...], tuple[int, Any, Any]] = {}

    def free(self, value: int) -> Any:
        """The next input, of which nothing is assumed."""
        self._input_count += 1
        return Size(self, _INPUT, self._input_count - 1, None, value)

    def input(self, value: int, kind: str = "size") -> Any:
        """The next input. Below 2 it is a constant, and inputs of a kind that are equal stay so."""
        size = self.free(value)
        if value < 2:
            return int(size)
        first = self._by_value.setdefault((kind, value), size)
        self.note(*((_BELOW, 1, size) if first is size else (_EQUAL, size, first)))
        first.least = 2
        return first

    def note(self, op: int, a: Any, b: Any) -> None:
        self._assumed.setdefault((op, _identity(a), _identity(b)), (op, a, b))

    def is_below(self, a: Any, b: Any) -> bool:
        if type(a) is float or type(b) is float:
            known = hint if math.inf in (abs(hint(a)), abs(hint(b))) else float
            return bool(known(a) < known(b))
        below = bool(hint(a) < hint(b))
        certain = type(a) is int and a < _least(b) if below else type(b) is int and b <= _least(a)
        if not certain and a is not b:
            self.note(*((_BELOW, a, b) if below else (_AT_MOST, b, a)))
        return below

    def combine(self, op: int, a: Any, b: Any) -> Any:
        if type(a) is not Size and op in (_ADD, _MULTIPLY):
            a, b = b, a
        if type(b) is not Size:
            if (b == 0 and op in (_ADD, _SUBTRACT)) or (b == 1 and op in (_MULTIPLY, _DIVIDE)):
                return a
            if (b == 0 and op == _MULTIPLY) or (b == 1 and op == _MODULO):
                return 0
        elif a is b and op not in (_ADD, _MULTIPLY):
            return {_SUBTRACT: 0, _DIVIDE: 1, _MODULO: 0}.get(op, a)
        key = op, _identity(a), _identity(b)
        if key not in self._sizes:
            size = self._sizes[key] = Size(self, op, a, b, _OPERATIONS[op](hint(a), hint(b)))
            low, other = _least(a), _least(b)
            if op in (_ADD, _SMALLER, _LARGER) or (op == _MULTIPLY and low >= 0 <= other):
                size.least = _OPERATIONS[op](low, other)
        return self._sizes[key]

    def formula(self, outputs: Sequence[Any], *, guarded: bool = True) -> Formula:
        code: list[list[Any]] = []
        constants: dict[int, int] = {}
        places: dict[int, int] = {}

        def place(size: Any) -> int:
            """Constants count down from -1, until it is known how many there are."""
            if type(size) is not Size:
                return constants.setdefault(int(size), -1 - len(constants))
            if size.op == _INPUT:
                return int(size.left)
            if id(size) not in places:
                for one in _operands_first(size, places):
                    code.append([one.op, place(one.left), place(one.right)])
                    places[id(one)] = self._input_count + len(code) - 1
            return places[id(size)]

        for op, a, b in self._assumed.values() if guarded else ():
            code.append([op, place(a), place(b)])
        results = [place(size) for size in outputs]
        shift = len(constants)
        return Formula(
            self._input_count,
            tuple(reversed(constants)),
            tuple((op, a + shift, b + shift) for op, a, b in code),
            tuple(result + shift for result in results),
        )


class Formula(NamedTuple):
    """A trace as a table. Its registers are the constants, the inputs, and one an instruction."""

    input_count: int
    constants: tuple[int, ...]
    code: tuple[tuple[int, int, int], ...]  # an operation, and the registers of its operands
    outputs: tuple[int, ...]

    def evaluate(self, inputs: Sequence[int]) -> list[int] | None:
        """None if a guard fails."""
        registers = [*self.constants, *inputs[: self.input_count]]
        try:
            for op, a, b in self.code:
                value = _OPERATIONS[op](registers[a], registers[b])
                if value is False:
                    return None
                registers.append(value)
        except ZeroDivisionError:
            return None
        return [registers[output] for output in self.outputs]

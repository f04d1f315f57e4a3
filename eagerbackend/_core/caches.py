"""Bounded tables of what has been decided. To add to one takes the lock, and to look does not."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

from eagerbackend._core.sizes import Formula

T = TypeVar("T")
_MOST_VARIANTS = 64
_MOST_ANSWERS = 32


class Cache(Generic[T]):
    """Drops the least recently used values once their weights add up to more than `limit`."""

    def __init__(self, limit: int) -> None:
        self._room = limit
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()

    def get(self, key: Hashable) -> T | None:
        try:
            self._entries.move_to_end(key)
            return self._entries[key][0]
        except KeyError:
            return None

    def add(self, key: Hashable, value: T, weight: int = 1) -> T:
        self._room += self._entries.pop(key, (None, 0))[1] - weight
        self._entries[key] = value, weight
        while self._room < 0 and len(self._entries) > 1:
            self._room += self._entries.popitem(last=False)[1][1]
        return value


class Variant:
    """A decision, for the sizes that pass the guards of `formula`."""

    __slots__ = ("decision", "formula", "was_used")

    def __init__(self, formula: Formula, decision: Any) -> None:
        self.formula, self.decision, self.was_used = formula, decision, True


class Variants(Generic[T]):
    """The decisions for one structure. The newest goes first: it is usually the most general."""

    __slots__ = ("_answers", "entries", "native")

    def __init__(self) -> None:
        self.entries: tuple[Variant, ...] = ()
        self.native: object = None  # the C++ module's form of this table
        self._answers: dict[tuple[int, ...], tuple[Variant, list[int]]] = {}

    def find(self, inputs: tuple[int, ...]) -> tuple[T, list[int]] | None:
        """The decision that fits, and the outputs of its formula."""
        if (answer := self._answers.get(inputs)) is None:
            evaluated = ((one, one.formula.evaluate(inputs)) for one in self.entries)
            answer = next(((one, out) for one, out in evaluated if out is not None), None)
            if answer is None:
                return None
            if len(self._answers) >= _MOST_ANSWERS:
                self._answers = {}
            self._answers[inputs] = answer
        answer[0].was_used = True
        return answer[0].decision, answer[1]

    def add(self, formula: Formula, decision: T) -> None:
        kept = self.entries
        if len(kept) >= _MOST_VARIANTS:  # those unused since it was last full go first
            kept = tuple([one for one in kept if one.was_used][: _MOST_VARIANTS * 3 // 4])
            for one in kept:
                one.was_used = False
        self.entries, self._answers = (Variant(formula, decision), *kept), {}

"""Recorded ops that have not run, in segments that are independent of each other.

Ops read and write cells, which stand for storages, so views and in-place ops need no special
treatment. Two ops share a segment when one writes a cell that the other touches; a read therefore
runs one segment and leaves the others pending.

The C++ module has a queue with the same interface, which takes over once it is loaded. So a cell is
looked up again whenever the lock has been let go.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from eagerbackend._core.lock import lock
from eagerbackend._ir.recipe import Recipe


class Cell:
    """The state of one storage."""

    __slots__ = (
        "attached",
        "buffer",
        "device",
        "error",
        "is_counted",
        "loans",
        "nbytes",
        "owner",
        "pins",
        "readers",
        "writer",
    )  # fmt: skip

    def __init__(self, device: Any, nbytes: int, owner: Callable[[], Any]) -> None:
        self.device, self.nbytes, self.owner = device, nbytes, owner
        self.buffer: Any = None
        self.writer: Segment | None = None
        self.readers: tuple[Segment, ...] = ()
        self.attached = False  # the storage points at current data on the host
        self.loans: list[Any] | None = None  # who else may touch that data at any moment
        self.pins = 0  # how many native ops are using that data now
        self.error: BaseException | None = None  # see `failures`
        self.is_counted = False  # in `new_bytes`

    @property
    def is_alive(self) -> bool:
        """Whether a tensor can still see it."""
        return self.owner() is not None


_Entry = tuple[Recipe, Sequence[Cell], tuple[int, ...], tuple[Any, ...]]


class Segment:
    """Nothing joins one that `is_running`. Until it is retired, its first ops stay as they are."""

    __slots__ = ("device", "entries", "is_queued", "is_running", "promised", "thread")

    def __init__(self, device: Any) -> None:
        self.device, self.is_queued, self.is_running = device, True, False
        self.entries: list[_Entry] = []
        self.promised = 0  # its part of the account's
        self.thread = 0  # that recorded its last op

    @property
    def op_count(self) -> int:
        return len(self.entries)

    def recipes(self) -> list[Recipe]:
        return [entry[0] for entry in self.entries]

    def cells(self) -> list[Cell]:
        return list(_cells_of(self.entries))

    def last_ops(self, count: int) -> list[Any]:
        """With cells in place of slots."""
        return self.entries[-count:]

    def batch(self, count: int) -> tuple[list[Any], list[Cell], tuple[bool, ...]]:
        """Its first ops, their cells in order of use, and whether each is needed afterwards."""
        slots: dict[Cell, int] = {}
        ops = [
            (recipe, tuple([slots.setdefault(cell, len(slots)) for cell in cells]), *rest)
            for recipe, cells, *rest in self.entries[:count]
        ]
        later = _cells_of(self.entries[count:])
        return ops, list(slots), tuple([cell in later or cell.is_alive for cell in slots])


def _cells_of(entries: Iterable[_Entry]) -> dict[Cell, None]:
    return {cell: None for entry in entries for cell in entry[1]}


class Account:
    """Of a device: the bytes of all results of its pending ops, and how many more bytes may come
    into use before `room` has to look at its memory again."""

    promised = credit = 0


class Queue:
    """`new_bytes` is the memory that it has seen come into use, since that was last reset."""

    def __init__(self) -> None:
        self._segments: dict[Segment, None] = {}
        self._accounts = defaultdict[Any, Account](Account)
        self.op_count = self.new_bytes = 0

    def account(self, device: Any) -> Account:
        return self._accounts[device]

    def cell_of(self, storage: Any) -> Cell | None:
        return getattr(storage, "_cell", None)

    def give_cell(self, storage: Any, device: Any) -> Cell:
        cell = storage._cell = Cell(device, storage.nbytes(), weakref.ref(storage))
        return cell

    def new_cell(self, device: Any, nbytes: int, is_alive: bool) -> Cell:
        """One that belongs to no storage."""
        return Cell(device, nbytes, lambda: is_alive or None)

    @property
    def segment_count(self) -> int:
        return len(self._segments)

    def segments(self) -> list[Segment]:
        """Oldest first."""
        return list(self._segments)

    def append(
        self,
        device: Any,
        recipe: Recipe,
        cells: Sequence[Cell],
        inputs: tuple[int, ...],
        scalars: tuple[Any, ...],
    ) -> Segment:
        """No segment that the op has to follow may be running."""
        segment = None
        for cell in cells:
            if cell.writer is not None:
                segment = self._merge(segment, cell.writer)
        for operand in recipe.mutated:
            while other := next((r for r in cells[operand].readers if r is not segment), None):
                segment = self._merge(segment, other)
        if segment is None:
            segment = Segment(device)
            self._segments[segment] = None
        for operand in recipe.written:
            cells[operand].writer, cells[operand].readers = segment, ()
        account, promised = self._accounts[device], sum(cells[i].nbytes for i in recipe.created)
        account.promised += promised
        segment.promised, segment.thread = segment.promised + promised, threading.get_ident()
        for cell in cells:
            account.credit -= 0 if cell.is_counted else cell.nbytes
            if cell.writer is None and segment not in cell.readers:
                cell.readers += (segment,)
                self.new_bytes += 0 if cell.is_counted else cell.nbytes
            cell.is_counted = True
        segment.entries.append((recipe, cells, inputs, scalars))
        self.op_count += 1
        return segment

    def join_own(self) -> None:
        """Make one segment on each device of what this thread has recorded."""
        joined: dict[Any, Segment] = {}
        with lock:
            for segment in self.segments():
                if segment.thread == threading.get_ident() and not segment.is_running:
                    joined[segment.device] = self._merge(joined.get(segment.device), segment)

    def _merge(self, a: Segment | None, b: Segment) -> Segment:
        if a is None or a is b:
            return b
        if len(a.entries) < len(b.entries):
            a, b = b, a
        for cell in _cells_of(b.entries):
            if cell.writer is b:
                cell.writer = a
            else:
                cell.readers = (*(r for r in cell.readers if r is not a and r is not b), a)
        a.entries += b.entries
        a.promised += b.promised
        b.entries, b.is_queued = [], False
        del self._segments[b]
        return a

    def retire(self, segment: Segment, count: int) -> None:
        """Forget the first `count` ops, and queue the rest anew."""
        for cell in _cells_of(segment.entries):
            if cell.writer is segment:
                cell.writer = None
                self.new_bytes += 0 if cell.buffer is None else cell.nbytes
            else:
                cell.readers = tuple([r for r in cell.readers if r is not segment])
        del self._segments[segment]
        self.op_count -= len(segment.entries)
        self._accounts[segment.device].promised -= segment.promised
        rest, segment.entries = segment.entries[count:], []
        segment.is_queued = segment.is_running = False
        for entry in rest:
            self.append(segment.device, *entry)

    def run_known(self, segment: Segment, count: int, reason: str) -> bool:
        """Run its first ops without Python, if this queue can."""
        return False

    def remember(self, segment: Segment, count: int, alive: Sequence[bool], program: Any) -> None:
        """What `run_known` is to run for ops like these."""


current = Queue()


def __getattr__(name: str) -> Any:  # TEMPORARY, until the runtime is in place
    return getattr(current, name)

"""Recorded ops that have not run, in segments that are independent of each other.

Ops read and write cells, which stand for storages, so views and in-place ops need no special
treatment. Two ops share a segment when one writes a cell that the other touches; a read therefore
runs one segment and leaves the others pending.
"""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from eagerbackend._ir.step import Step

SEGMENT_OPS = 256
TOTAL_OPS = 4096
DEAD_BYTES = 32 << 20


class Layout(NamedTuple):
    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(eq=False, slots=True)
class Recipe:
    """How to compute an aten op for one signature. Its operands are inputs, then new results."""

    name: str
    steps: Sequence[Step]
    layouts: Sequence[Layout]
    mutated: Sequence[int]
    created: dict[int, int]  # operand to bytes
    temporaries: dict[int, int]
    sizes: Sequence[Any]  # scalar slots -1, -2, ...
    run_natively: Callable[[list[Any], Sequence[Any]], list[Any]]
    is_aten_call: bool = True
    fingerprint: bytes = field(init=False)  # four bytes that stand for the name

    def __post_init__(self) -> None:
        self.fingerprint = zlib.crc32(self.name.encode()).to_bytes(4)


def _gone() -> None:
    return None


class Cell:
    """The state of one storage. `owner` returns the storage while any tensor still uses it."""

    __slots__ = (
        "__weakref__", "attached", "buffer", "device", "error", "loans", "nbytes", "owner",
        "readers", "writer",
    )  # fmt: skip

    def __init__(self, device: Any, nbytes: int, owner: Callable[[], Any] = _gone) -> None:
        self.device = device
        self.nbytes = nbytes
        self.owner = owner
        self.buffer: Any = None
        self.writer: Segment | None = None
        self.readers: dict[Segment, None] | None = None
        self.attached = False  # the storage points at current data on the host
        self.loans = 0  # how many outsiders may touch that data at any moment
        self.error: BaseException | None = None


# A recipe, its cells, the byte offset into each (None if all are zero), and its scalars.
PendingOp = tuple[Recipe, list[Cell], list[int] | None, Sequence[Any]]


class Segment:
    __slots__ = ("device", "ops")

    def __init__(self, device: Any) -> None:
        self.device = device
        self.ops: list[PendingOp] = []


class Queue:
    __slots__ = ("newly_held", "op_count", "segments")

    def __init__(self) -> None:
        self.segments: dict[Segment, None] = {}  # oldest first
        self.op_count = 0
        self.newly_held = 0

    def append(self, device: Any, op: PendingOp) -> Segment:
        recipe, cells = op[0], op[1]
        segment = None
        for cell in cells:
            writer = cell.writer
            if writer is not None and writer is not segment:
                segment = writer if segment is None else self._merge(segment, writer)
        for operand in recipe.mutated:
            while other := next(
                (r for r in cells[operand].readers or () if r is not segment), None
            ):
                segment = other if segment is None else self._merge(segment, other)
        if segment is None:
            segment = Segment(device)
            self.segments[segment] = None
        for operand in recipe.created:
            cells[operand].writer = segment
        for cell in cells:
            if cell.writer is None:
                if cell.readers is None:
                    cell.readers = {}
                if segment not in cell.readers:
                    cell.readers[segment] = None
                    self.newly_held += cell.nbytes
        for operand in recipe.mutated:
            cells[operand].writer = segment
        segment.ops.append(op)
        self.op_count += 1
        return segment

    def _merge(self, a: Segment, b: Segment) -> Segment:
        if len(a.ops) < len(b.ops):
            a, b = b, a
        for op in b.ops:
            for cell in op[1]:
                if cell.writer is b:
                    cell.writer = a
                if cell.readers and b in cell.readers:
                    del cell.readers[b]
                    cell.readers[a] = None
        a.ops += b.ops
        del self.segments[b]
        return a

    def retire(self, segment: Segment, cells: Any, count: int) -> None:
        """Forget the first `count` ops, and queue the rest anew. `cells` are those of all ops."""
        for cell in cells:
            if cell.writer is segment:
                cell.writer = None
            if cell.readers:
                cell.readers.pop(segment, None)
        del self.segments[segment]
        self.op_count -= len(segment.ops)
        rest, segment.ops = segment.ops[count:], []
        for op in rest:
            self.append(segment.device, op)

    def withdraw_last(self, segment: Segment) -> None:
        cells = cells_of(segment.ops)
        segment.ops.pop()
        self.op_count -= 1
        self.retire(segment, cells, 0)

    def hoarders(self) -> list[Segment]:
        """The segments that keep the memory of dead tensors, if that has become too much."""
        self.newly_held = 0
        dead = {
            cell: segment
            for segment in self.segments
            for op in segment.ops
            for cell in op[1]
            if cell.buffer is not None and cell.owner() is None
        }
        sizes = [cell.nbytes for cell in dead]
        # An op or two on large temporaries is the usual start of a fused group.
        if sum(sizes) <= max(DEAD_BYTES, 2 * max(sizes, default=0)):
            return []
        return list(dict.fromkeys(dead.values()))

    def unwanted(self) -> list[Segment]:
        """The segments whose results have all died."""
        return [
            segment
            for segment in self.segments
            if not any(c.writer is segment and c.owner() is not None for c in cells_of(segment.ops))
        ]


def cells_of(ops: Sequence[PendingOp]) -> dict[Cell, None]:
    return {cell: None for op in ops for cell in op[1]}


def cut_point(ops: Sequence[PendingOp]) -> int:
    """Where to end a full segment: after the run of op names that hashes lowest.

    The choice depends on content and not on position, so a loop is always cut at the same place in
    its body, and its pieces share kernels.
    """
    start = len(ops) // 2 - 24
    names = b"".join([op[0].fingerprint for op in ops[start:-9]])
    hashes = [zlib.crc32(names[end - 96 : end]) for end in range(len(names), 95, -4)]
    return len(ops) - 9 - hashes.index(min(hashes))

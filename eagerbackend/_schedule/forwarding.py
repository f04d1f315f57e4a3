"""Reads the source of a copy in place of the copy.

A rolled, padded or joined tensor is written block by block. A step that reads it is cut into pieces
that each lie within one block, and so can load from that block's source. A copy that nothing reads
any more is dropped.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from eagerbackend._ir.step import IndexMap, Interval, Step, cut_axes, divide_each_other
from eagerbackend._schedule.chained_copies import shorten

_MOST_PIECES = 32
_MOST_BLOCKS = 64
_FEW_POINTS = 1 << 13


class Piece(NamedTuple):
    """All or part of the step at `origin`. `needs` are the earlier pieces whose writes it reads."""

    step: Step
    origin: int
    is_part: bool
    needs: frozenset[int]


class _Unsuitable(Exception):
    """The step reads in a way that does not line up with the blocks."""


def forward_copies(steps: Sequence[Step], unseen: Container[int]) -> list[Piece]:
    """`steps` are in running order, and nothing else reads the operands in `unseen`."""
    history = _History(unseen)
    for origin, step in shorten(steps, unseen).items():
        for piece in history.pieces_of(step, origin):
            history.add(piece)
    needed, kept = set[int](), []
    for position, piece in reversed(list(enumerate(history.pieces))):
        if position in needed or not history.is_spare_copy(piece.step):
            needed |= piece.needs
            kept.append(piece)
    return kept[::-1]


class _Grid(NamedTuple):
    """Coordinates in an operand: one move along each is that many elements, ending in 1."""

    strides: list[int]

    @staticmethod
    def of(maps: Iterable[IndexMap]) -> "_Grid":
        strides = sorted({1, *(stride for access in maps for stride in access.strides if stride)})
        if strides[0] < 0 or not divide_each_other(strides):
            raise _Unsuitable
        return _Grid(strides[::-1])

    def cuts(self, sizes: Sequence[int], access: IndexMap) -> set[int]:
        """Where to cut an iteration space, so that each dimension runs along one coordinate."""
        found = set()
        for dim, (size, stride) in enumerate(zip(sizes, access.strides, strict=True)):
            crossed = [line for line in self.strides if 0 < stride < line < stride * size]
            found |= {line // stride * math.prod(sizes[dim + 1 :]) for line in crossed}
        return found

    def area(self, sizes: Sequence[int], access: IndexMap) -> list[Interval]:
        """The coordinates that an index map reaches."""
        area, rest = [], access.offset
        for outer, stride in zip([math.inf, *self.strides], self.strides, strict=False):
            start, rest = divmod(rest, stride)
            along = [size for size, s in zip(sizes, access.strides, strict=True) if s == stride]
            area.append(Interval(start, start + math.prod(along)))
            if len(along) > 1 or area[-1].stop * stride > outer:
                raise _Unsuitable
        return area


class _Block(NamedTuple):
    """An area that piece `writer` wrote. `source` maps the grid, if it still has those values."""

    area: list[Interval]
    writer: int
    source: IndexMap | None


class _Read(NamedTuple):
    """A load from blocks, latest first. `dims` are the step's dimension for each coordinate."""

    index_map: IndexMap
    area: list[Interval]
    dims: list[int | None]
    blocks: list[_Block]

    def edges(self, dim: int) -> set[int]:
        if dim not in self.dims:
            return set()
        own = self.area[axis := self.dims.index(dim)]
        ends = (
            end for block in self.blocks for end in (block.area[axis].start, block.area[axis].stop)
        )
        return {end - own.start for end in ends if own.holds(end)}

    def resolve(self, starts: Sequence[int], sizes: Sequence[int]) -> tuple[IndexMap | None, int]:
        """For a piece of the step: what to load instead, if anything, and the block's writer."""
        pairs = zip(self.area, self.dims, strict=True)
        point = [own.start + (0 if dim is None else starts[dim]) for own, dim in pairs]
        block = next((b for b in self.blocks if all(map(Interval.holds, b.area, point))), None)
        if block is None:
            raise _Unsuitable
        if (source := block.source) is None:
            return None, block.writer
        offset, strides = source.offset, list(self.index_map.strides)
        for at, own, dim, stride in zip(point, block.area, self.dims, source.strides, strict=True):
            offset += (at - own.start) * stride
            if dim is not None and sizes[dim] > 1:
                strides[dim] = stride
        return source._replace(offset=offset, strides=tuple(strides)), block.writer


class _History:
    """The pieces so far, and which of them wrote to each operand."""

    def __init__(self, unseen: Container[int]) -> None:
        self.pieces: list[Piece] = []
        self._unseen = unseen
        self._writers: dict[int, list[int]] = defaultdict(list)
        self._copied: set[int] = set()

    def is_spare_copy(self, step: Step) -> bool:
        if len(step.nodes) != 1 or len(step.writes) != 1 or any(step.reduced):
            return False
        return step.nodes[0].op == "load" and step.writes[0].operand in self._unseen

    def add(self, piece: Piece) -> None:
        for operand in _written(piece.step):
            self._writers[operand].append(len(self.pieces))
        if self.is_spare_copy(piece.step):
            self._copied |= _written(piece.step)
        self.pieces.append(piece)

    def pieces_of(self, step: Step, origin: int) -> list[Piece]:
        if any(load.operand in self._copied for load in step.loads()):
            try:
                return self._cut(step, origin)
            except _Unsuitable:
                pass
        return [Piece(step, origin, False, self._writers_of(step.loads()))]

    def _writers_of(self, maps: Iterable[IndexMap]) -> frozenset[int]:
        return frozenset(w for access in maps for w in self._writers.get(access.operand, ()))

    def _cut(self, step: Step, origin: int) -> list[Piece]:
        step = self._aligned(_simplified(step))
        reads = {w: self._read(step, w) for w in step.loads() if w.operand in self._copied}
        edges = [
            sorted({0, size}.union(*(read.edges(dim) for read in reads.values())))
            for dim, size in enumerate(step.sizes)
        ]
        _check_worth(step, edges, reads.values())
        areas = list(itertools.product(*map(itertools.pairwise, edges)))
        return [self._piece(step, area, reads, origin, len(areas) > 1) for area in areas]

    def _piece(
        self,
        step: Step,
        area: Sequence[tuple[int, int]],
        reads: dict[IndexMap, _Read],
        origin: int,
        is_part: bool,
    ) -> Piece:
        starts, sizes = ([start for start, _ in area], tuple(stop - start for start, stop in area))
        part = step.narrowed(starts, sizes)
        nodes, needs = list(part.nodes), set[int]()
        for position, node in enumerate(step.nodes):
            if node.op != "load":
                continue
            read = reads.get(node.attr)
            source, writer = read.resolve(starts, sizes) if read else (nodes[position].attr, -1)
            if source is None:
                needs.add(writer)
            else:
                nodes[position] = node._replace(attr=source)
                needs |= self._writers_of([source])
        return Piece(part._replace(nodes=tuple(nodes)), origin, is_part, frozenset(needs))

    def _writes_to(self, operand: int) -> list[tuple[int, Step]]:
        """Each write as a step of its own, which keeps its load if it is a copy."""
        if len(self._writers[operand]) > _MOST_BLOCKS:
            raise _Unsuitable
        found = []
        for writer in self._writers[operand]:
            step = self.pieces[writer].step
            nodes = step.nodes if self.is_spare_copy(step) else ()
            for write in (write for write in step.writes if write.operand == operand):
                found.append((writer, _simplified(step._replace(nodes=nodes, writes=(write,)))))
        return found

    def _grid(self, access: IndexMap, writes: list[tuple[int, Step]]) -> _Grid:
        maps = [step.writes[0].index_map for _, step in writes]
        if any(other.dtype != access.dtype for other in maps):
            raise _Unsuitable
        return _Grid.of([access, *maps])

    def _aligned(self, step: Step) -> Step:
        loads = [load for load in step.loads() if load.operand in self._copied]
        cuts = (self._grid(w, self._writes_to(w.operand)).cuts(step.sizes, w) for w in loads)
        return _cut_at(step, set[int]().union(*cuts))

    def _read(self, step: Step, access: IndexMap) -> _Read:
        writes = self._writes_to(access.operand)
        grid = self._grid(access, writes)
        dims = [access.strides.index(s) if s in access.strides else None for s in grid.strides]
        blocks = [self._block(grid, i, write, _written(step)) for i, write in reversed(writes)]
        return _Read(access, grid.area(step.sizes, access), dims, blocks)

    def _block(self, grid: _Grid, writer: int, step: Step, changing: set[int]) -> _Block:
        step = _cut_at(step, grid.cuts(step.sizes, step.writes[0].index_map))
        target, source = step.writes[0].index_map, next(step.loads(), None)
        area = grid.area(step.sizes, target)
        if source is None or source.operand in changing:
            return _Block(area, writer, None)
        along = dict(zip(target.strides, source.strides, strict=True))
        is_current = max(self._writers.get(source.operand, [-1])) < writer
        if not is_current or along.get(1, 1) != 1:  # else the pieces could not share a kernel
            return _Block(area, writer, None)
        strides = tuple(along.get(stride, 0) for stride in grid.strides)
        return _Block(area, writer, source._replace(strides=strides))


def _written(step: Step) -> set[int]:
    return {write.operand for write in step.writes}


def _simplified(step: Step) -> Step:
    if not step.is_elementwise or step.is_irregular or step.gathered:
        raise _Unsuitable
    return step.reordered(range(len(step.sizes)))


def _cut_at(step: Step, cuts: set[int]) -> Step:
    own = (math.prod(step.sizes[dim:]) for dim in range(len(step.sizes) + 1))
    ordered = sorted({*own, *cuts})
    if not divide_each_other(ordered):
        raise _Unsuitable
    return step.on_axes(cut_axes(step.sizes, step.reduced, ordered))


def _check_worth(step: Step, edges: list[list[int]], reads: Iterable[_Read]) -> None:
    """Pieces are vectorised along their rows as they are, so few points may be in short ones."""
    if not any(block.source for read in reads for block in read.blocks):
        raise _Unsuitable
    if math.prod(len(along) - 1 for along in edges) > _MOST_PIECES:
        raise _Unsuitable
    points = math.prod(step.sizes)
    if points > _FEW_POINTS:
        short = sum(b - a for a, b in itertools.pairwise(edges[-1]) if b - a < 16)
        is_strided = (access.strides[-1] not in (0, 1) for access in step.index_maps())
        if 8 * short > step.sizes[-1] or any(is_strided):
            raise _Unsuitable

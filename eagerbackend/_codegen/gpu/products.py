"""Tiled products. The factors are any expressions, so a convolution is one too.

A workgroup has a square tile of the result, whose side is the node's `attr`. It computes a slab of
each factor into workgroup memory, and each thread adds to its own sums in registers.
"""

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.gpu import tiles
from eagerbackend._codegen.gpu.loops import GpuLoopNest
from eagerbackend._codegen.gpu.tiles import Team, Tile
from eagerbackend._codegen.loops import Point
from eagerbackend._core.kernel import GPU_WORKGROUP, Kernel, Node, Target, sides_of

_SLAB = 16


class ProductNest(GpuLoopNest):
    """A third argument of the node says which elements of the second factor count."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        assert kernel.contraction is not None
        self._product, self._sides = kernel.contraction, sides_of(kernel)
        self._number = kernel.nodes.index(self._product)
        nodes = list(kernel.nodes)
        nodes[self._number] = Node("sum of a tile", self._product.dtype)
        super().__init__(kernel._replace(nodes=tuple(nodes)), target)

    def workgroup(self, group: Reg, thread: Reg) -> None:
        code, side, work = self.code, self._product.attr, self._product.dtype
        self._team, (batch, self._rows, self._columns) = Team(thread), self._sides
        across, down = ((self.count(dims) + (side - 1)) // side for dims in self._sides[:0:-1])
        self._left, group = group % across * side, group // across
        self._top, group = group % down * side, group // down
        part, point = (
            group // self.count(batch),
            Point(self.unravel(group % self.count(batch), batch)),
        )

        slab = _SLAB * (side + 1)
        memory = tiles.workgroup_memory(code, work, max(side * side, 3 * slab))
        slabs = [
            Tile(memory, work, i * slab, (side + 1, 1)) for i in range(len(self._product.args))
        ]
        depth = self.count(self.reduced)
        share = ((depth - 1) // self.parts // _SLAB + 1) * _SLAB

        def add_slab(first: Reg, sums: list[Reg]) -> list[Reg]:
            for number, tile in enumerate(slabs):
                self._fill(tile, number, point, first)
            tiles.barrier(code)
            factors = slabs[0].transposed, slabs[1]
            sums = self._team.multiply(factors, (side, side, _SLAB), sums, *slabs[2:])
            tiles.barrier(code)
            return sums

        zeros = [code.const(0, work)] * (side * side // GPU_WORKGROUP)
        sums = code.loop(
            (part * share, (part * share + share).at_most(depth), _SLAB), add_slab, zeros
        )
        result = Tile(memory, work, 0, (side, 1))
        self._team.spill(result, side, sums)
        tiles.barrier(code)
        self._finish(result, point, part)

    def _fill(self, tile: Tile, number: int, point: Point, first: Reg) -> None:
        node, side = self._product.args[number], self._product.attr
        dims, start = (self._columns, self._left) if number else (self._rows, self._top)

        def one(k: Reg, i: Reg) -> None:
            def value() -> list[Reg]:
                at = point.inside(
                    self.unravel(first + k, self.reduced) | self.unravel(start + i, dims)
                )
                self.evaluate([node], at)
                found = at.values[node]
                return [found.pick(zero.like(1), zero) if found.element == "i1" else found]

            exists = (first + k < self.count(self.reduced)) & (start + i < self.count(dims))
            zero = self.code.const(0, tile.element)
            tile.write(k, i, self.code.branch(exists, value, lambda: [zero])[0])

        loads = (self.kernel.nodes[i] for i in self._needed([node], {}))
        strides = [self.kernel.accesses[load.attr].strides for load in loads if load.op == "load"]
        if any(own[dim] == 1 for own in strides for dim in dims):
            self._team.over(_SLAB, side, one)
        else:
            self._team.over(side, _SLAB, lambda i, k: one(k, i))

    def _finish(self, result: Tile, point: Point, part: Reg) -> None:
        """The epilogue, with neighbouring threads on neighbouring elements."""
        side = self._product.attr

        def one(turn: Reg, _: list[Reg]) -> list[Reg]:
            flat = turn * GPU_WORKGROUP + self._team.thread
            i, j = flat // side, flat % side
            i, j = (i, j) if self.kept[-1] in self._columns else (j, i)
            row, column = self._top + i, self._left + j

            def store() -> list[Reg]:
                at = point.inside(
                    self.unravel(row, self._rows) | self.unravel(column, self._columns)
                )
                at.values[self._number] = result.read(i, j)
                self.compute_row(at, part)
                return []

            exists = (row < self.count(self._rows)) & (column < self.count(self._columns))
            return self.code.branch(exists, store)

        self.code.loop((part.like(0), side * side // GPU_WORKGROUP, 1), one)

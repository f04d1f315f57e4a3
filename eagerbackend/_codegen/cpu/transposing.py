"""Copies a tile that is contiguous down its columns to one that is contiguous along its rows."""

from collections.abc import Callable

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.cpu.pointers import Matrix, Pointer


def copy_transposed(
    source: Matrix, target: Callable[[Reg, Reg], Pointer], corners: tuple[Reg, Reg, Reg, Reg]
) -> None:
    """In blocks of 8 by 8. `target` gives the place of a row and a column."""
    code, (top, left, bottom, right) = source.start.code, corners
    with code.each(left, right, 8) as column, code.each(top, bottom, 8) as row:
        rows, columns = (row, (row + 8).at_most(bottom)), (column, (column + 8).at_most(right))

        def whole() -> None:
            lines = [source.at(row, column + k).read(8) for k in range(8)]
            for k, line in enumerate(transposed(lines)):
                target(row + k, column).write(line)

        def edge() -> None:
            with code.each(*columns) as j, code.each(*rows) as i:
                value = source.at(i, j).read()
                target(i, j).write(value)

        code.either((row + 8 <= bottom) & (column + 8 <= right), whole, edge)


def transposed(lines: list[Reg]) -> list[Reg]:
    """Exchange ever smaller off-diagonal blocks."""
    n = len(lines)
    for size in (n >> level for level in range(1, n.bit_length())):
        low = [n + k - size if k & size else k for k in range(n)]
        high = [n + k if k & size else k + size for k in range(n)]
        pairs = [(lines[i & ~size], lines[i | size]) for i in range(n)]
        lines = [a.shuffle(b, high if i & size else low) for i, (a, b) in enumerate(pairs)]
    return lines

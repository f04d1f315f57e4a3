"""Copies a tile that is contiguous down its columns to one that is contiguous along its rows."""

from collections.abc import Callable
from typing import Any

from eagerbackend._codegen.builder import Builder, Reg


def copy_transposed(
    code: Builder,
    rows: tuple[Reg, Reg],
    columns: tuple[Reg, Reg],
    read: Callable[[Reg, Reg, int], Reg],
    write: Callable[[Reg, Reg, Reg], None],
) -> None:
    """In blocks of 8 by 8. `read` and `write` take a row and a column, then lanes or a value."""
    (top, bottom), (left, right) = rows, columns

    def whole(row: Reg, column: Reg) -> list[Reg]:
        lines = [read(row, column + k, 8) for k in range(8)]
        for k, line in enumerate(transposed(lines)):
            write(row + k, column, line)
        return []

    def one(row: Reg, column: Reg) -> list[Reg]:
        write(row, column, read(row, column, 1))
        return []

    def over(rows: Any, columns: Any, body: Callable[[Reg, Reg], list[Reg]]) -> list[Reg]:
        return code.loop(columns, lambda c, _: code.loop(rows, lambda r, _: body(r, c)))

    def block(row: Reg, column: Reg) -> list[Reg]:
        edge = (row, (row + 8).at_most(bottom), 1), (column, (column + 8).at_most(right), 1)
        inside = (row + 8 <= bottom) & (column + 8 <= right)
        return code.branch(inside, lambda: whole(row, column), lambda: over(*edge, one))

    over((top, bottom, 8), (left, right, 8), block)


def transposed(lines: list[Reg]) -> list[Reg]:
    """Exchange ever smaller off-diagonal blocks."""
    n = len(lines)
    for size in (n >> level for level in range(1, n.bit_length())):
        low = [n + k - size if k & size else k for k in range(n)]
        high = [n + k if k & size else k + size for k in range(n)]
        pairs = [(lines[i & ~size], lines[i | size]) for i in range(n)]
        lines = [a.shuffle(b, high if i & size else low) for i, (a, b) in enumerate(pairs)]
    return lines

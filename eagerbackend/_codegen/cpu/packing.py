"""Copies a block of an operand to scratch memory, widened and laid out for `tiles.multiply`."""

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.cpu.pointers import Matrix, outlined
from eagerbackend._codegen.cpu.tiles import Panels
from eagerbackend._codegen.cpu.transposing import transposed


@outlined
def pack(source: Matrix, target: Panels, rows: Reg, columns: Reg) -> None:
    """The last vector of each row is filled up with zeros, or with copies of the last column."""
    code, widened = source.start.code, source.start.widened
    lanes = code.lanes_of(target.start.dtype)

    def along_rows() -> None:
        with code.each(0, rows) as row, code.each(0, columns, lanes) as column:
            value = source.at(row, column).read_up_to(lanes, columns - column, source.column_stride)
            target.at(row, column).write(value)

    def by_squares() -> None:
        with code.each(0, columns, lanes) as column:
            starts = [source.at(0, (column + j).at_most(columns - 1)) for j in range(lanes)]
            with code.each(0, rows, lanes) as row:
                row = row.at_most(rows - lanes)  # the last overlaps the one before
                corner = target.at(row, column)
                lines = [widened((start + row).read(lanes)) for start in starts]
                for i, line in enumerate(transposed(lines)):
                    (corner + i * target.row_stride).write(line)

    if source.row_stride == 1 and source.column_stride != 1:
        code.either(rows >= lanes, by_squares, along_rows)
    else:
        along_rows()

"""Copies a block of an operand to scratch memory, widened and laid out for `tiles.multiply`."""

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.cpu.factors import COLUMNS, DEPTH, Factor
from eagerbackend._codegen.cpu.pointers import Matrix, outlined
from eagerbackend._codegen.cpu.tiles import Panels
from eagerbackend._codegen.cpu.transposing import transposed

_DECODED_TOGETHER = 4


@outlined
def pack(source: Matrix | Factor, target: Panels, rows: Reg, columns: Reg) -> None:
    """The last vector of each row is filled up with zeros, or with copies of the last column. An
    expression gives what it makes of those."""
    code, factor = target.start.code, Factor.of(source)
    lanes = code.lanes_of(target.start.dtype)

    def along_rows() -> None:
        with code.each(0, rows) as row:
            depth = factor.place(row, 0)[:-1]
            with code.each(0, columns, lanes) as column:
                (value,) = factor.read_across([[*depth, column]], lanes, columns - column)
                target.at(row, column).write(value)

    def by_squares() -> None:
        with code.each(0, columns, lanes) as column:
            starts = [factor.from_(0, (column + j).at_most(columns - 1)) for j in range(lanes)]
            with code.each(0, rows, lanes) as row:
                row = row.at_most(rows - lanes)  # the last overlaps the one before
                corner, place = target.at(row, column), factor.place(row, 0)
                lines = [factor.widened(start.read(place, lanes, DEPTH)) for start in starts]
                for i, line in enumerate(transposed(lines)):
                    (corner + i * target.row_stride).write(line)

    if factor.strides[DEPTH] == 1 and factor.strides[COLUMNS] != 1:
        has_squares = (factor.runs[-1] % lanes).eq(0) if factor.runs else rows >= lanes
        code.either(has_squares, by_squares, along_rows)
    else:
        along_rows()


@outlined
def decode(source: Factor, target: Matrix, depth: Reg, columns: Reg) -> None:
    """For `tiles.dots`: the depth stays contiguous. Meanwhile it fetches the next columns."""
    code = depth.code
    lanes = target.start.code.lanes_of("f64" if target.start.dtype == "f64" else "f32")
    with code.each(0, columns, _DECODED_TOGETHER) as column:
        own = [(column + j).at_most(columns - 1) for j in range(_DECODED_TOGETHER)]
        with source.over_runs(depth.like(0), depth // source.layer, lanes, []) as (place, k):
            if not source.runs:
                place = [k := k.at_most(depth - lanes)]  # the last overlaps the one before
            for j in own:
                source.address([*place, j + columns]).prefetch(level=2)
                target.at(k, j).write(source.read([*place, j], lanes, DEPTH))

"""Moves channels that interleave in memory to and from a vector for each.

A `step` is the distance between lanes, and a `count` says how many of them exist. A step that is
part of the code is short, so that whole vectors are worth moving.
"""

import itertools
from collections.abc import Sequence

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.cpu.pointers import Count, Pointer


def read(first: Pointer, width: int, lanes: int, step: Count, count: Reg | None) -> list[Reg]:
    """The `width` channels from `first` on."""
    code = first.code
    is_whole = isinstance(step, int) and (count is None or first.has_masked_moves)
    if step == 1 or (width == 1 and not is_whole):
        return [(first + channel).read(lanes, step, count) for channel in range(width)]
    if is_whole and isinstance(step, int):
        if count is None:
            span = (lanes - 1) * step + width  # memory may end there
            wide = first.read(span)
            wide = wide.shuffle(wide, [min(i, span - 1) for i in range(lanes * step)])
        else:
            wide = first.read_where(code.first_lanes((count - 1) * step + width, lanes * step))
        return _dealt(wide, step)[:width]
    if count is None:
        return _dealt(_joined([(first + step * i).read(width) for i in range(lanes)]), width)
    room = code.spilled(first.dtype, lanes * width)
    room.write(code.const(0, first.element, lanes * width))
    with code.each(0, count) as lane:
        (room + lane * width).write((first + step * lane).read(width))
    return _dealt(room.read(lanes * width), width)


def gather(first: Pointer, width: int, offsets: Reg, count: Reg) -> list[Reg]:
    """The channels at each of the `offsets`. Missing lanes repeat the first."""
    if width == 1:
        return [first.gather(offsets, count)]
    code, lanes = first.code, offsets.lanes
    offsets = code.first_lanes(count, lanes).pick(offsets, code.lane(offsets, 0))
    rows = [(first + code.lane(offsets, lane)).read(width) for lane in range(lanes)]
    return _dealt(_joined(rows), width)


def write(first: Pointer, values: Sequence[Reg], step: Count, count: Reg | None) -> None:
    code, width, lanes = first.code, len(values), values[0].lanes
    wide = _interleaved(values)
    if step == width and (count is None or width == 1 or first.has_masked_moves):
        first.write(wide, 1, count and count * width)
    elif isinstance(step, int) and step > width and first.has_quick_masked_stores:
        places = [divmod(i, step) for i in range(lanes * step)]
        mask = code.const([channel < width for _, channel in places], "i1", len(places))
        mask = mask if count is None else mask & code.first_lanes(count * step, len(places))
        picks = [lane * width + min(channel, width - 1) for lane, channel in places]
        first.write_where(wide.shuffle(wide, picks), mask)
    elif width == 1:
        first.write(wide, step, count)
    elif count is None:
        for lane in range(lanes):
            (first + step * lane).write(wide.shuffle(wide, range(lane * width, (lane + 1) * width)))
    else:
        room = code.spilled(first.dtype, wide.lanes)
        room.write(wide)
        with code.each(0, count) as lane_number:
            (first + step * lane_number).write((room + lane_number * width).read(width))


def _joined(vectors: Sequence[Reg]) -> Reg:
    """One after another. They are equally long."""
    if len(vectors) == 1:
        return vectors[0]
    half = 1 << (len(vectors) - 1).bit_length() - 1
    left, right = _joined(vectors[:half]), _joined(vectors[half:])
    total = left.lanes + right.lanes
    if right.lanes < left.lanes:
        right = right.shuffle(right, [i % right.lanes for i in range(left.lanes)])
    return left.shuffle(right, range(total))


def _dealt(wide: Reg, width: int) -> list[Reg]:
    """By halves as far as that goes, which takes the fewest shuffles."""
    if width == 1:
        return [wide]
    ways = width if width % 2 else 2
    shares = (wide.shuffle(wide, range(i, wide.lanes, ways)) for i in range(ways))
    dealt = [_dealt(share, width // ways) for share in shares]
    return list(itertools.chain(*zip(*dealt, strict=True)))


def _interleaved(values: Sequence[Reg]) -> Reg:
    if len(values) == 1:
        return values[0]
    ways = len(values) if len(values) % 2 else 2
    wide = _joined([_interleaved(values[i::ways]) for i in range(ways)])
    each = wide.lanes // ways
    return wide.shuffle(wide, [i % ways * each + i // ways for i in range(wide.lanes)])

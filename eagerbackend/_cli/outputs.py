"""Whether two runs of a script printed the same, but for the last digits of their numbers."""

import difflib
import math
import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import zip_longest

TOLERANCE = 1e-3
_FRACTION = re.compile(r"(-?(?:\d+\.\d*(?:e[-+]?\d{1,3})?|\d+e[-+]\d{1,3}))(?![\w.]\d)")


def _are_close(first: str, second: str) -> bool:
    """Rounding can put two close numbers one apart in their last digit. With under two decimals,
    as in "3." or "0.5", that would excuse too much."""
    exponent = max(int(Decimal(text).as_tuple().exponent) for text in (first, second))
    slack = 1.01 * 10.0**exponent if exponent < -1 else 0
    return math.isclose(float(first), float(second), rel_tol=TOLERANCE, abs_tol=slack)


def _words(line: str) -> list[str]:
    """Its text without spaces, which pad the columns of a tensor, and its fractions, in turn."""
    return ["".join(part.split()) for part in _FRACTION.split(line)]


def _agree(first: str | None, second: str | None) -> bool:
    if first is None or second is None:
        return False
    ours, theirs = _words(first), _words(second)
    return ours[::2] == theirs[::2] and all(map(_are_close, ours[1::2], theirs[1::2]))


def differences(first: list[str], second: list[str]) -> Iterator[tuple[str | None, str | None]]:
    """Pairs of lines. None stands for a line that one run lacks."""
    ours, theirs = (["#".join(_words(line)[::2]) for line in lines] for lines in (first, second))
    matcher = difflib.SequenceMatcher(None, ours, theirs)
    for _, start, stop, other_start, other_stop in matcher.get_opcodes():
        pairs = zip_longest(first[start:stop], second[other_start:other_stop])
        yield from (pair for pair in pairs if not _agree(*pair))

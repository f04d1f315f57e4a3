"""Whether two runs of a script printed the same results, but for the last digits of numbers."""

import difflib
import math
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import zip_longest
from typing import NamedTuple

TOLERANCE = 1e-3
_FRACTION = re.compile(r"(-?(?<!\d)(?:\d+\.\d*(?:e[-+]?\d{1,3})?|\d+e[-+]\d{1,3}))(?![\w.]\d)")

_NUMBER = r"(?<![\d.])(?:(?<![^\s(=:])\d{1,3}(?:,\d{3})+(?!,?\d)|\d+)(?:\.\d+)?(?:e[-+]?\d+)?"
_TIME_UNIT = r"(?:[nuµμm]?s|(?:milli|micro)?sec(?:ond)?s?|m|min(?:ute)?s?|h|hours?)(?![a-z])"
_DURATION = rf"{_NUMBER} ?{_TIME_UNIT}(?: ?{_NUMBER} ?{_TIME_UNIT}){{0,3}}"
_WORK = r"(?:it|iter|iteration|step|batch|epoch|sample|example|tok|token|img|image|flop)(?:e?s)?"
# What cannot be a result. A number of seconds can, so it takes a second native run to tell.
_MEASUREMENTS = (
    r"\b\d{4}[-/]\d\d[-/]\d\d(?!\d)",
    r"(?<![\d.:])\d+:[0-5]\d:[0-5]\d(?:[.,]\d+)?(?![\d:])",
    r"%\|[ #\d\u2588-\u258f]*\||\[[\d:]+<[\d:?]+",  # a progress bar, and its times
    rf"\b(?:took|elapsed(?: time)?|eta|(?:done|finished) in)[ :=]+(?:{_DURATION}|\d+:\d\d\b)",
    rf"(?:{_NUMBER}|\?) ?[kmgt]? ?{_WORK}(?:/| per )s(?:ec|econd)?\b|{_DURATION}/{_WORK}\b",
    rf"[-+]?{_NUMBER} ?[kmgt]i?b\b",
    r"(?<![a-z])(?:mem|memory|vram|(?:max|peak)[ _]?rss)"
    rf"(?:[ _(]+(?:used|usage|peak|allocated|bytes|[kmg]i?b))*[ )'\":=]+{_NUMBER}",
)
_MEASUREMENT = re.compile("|".join(_MEASUREMENTS), re.IGNORECASE)
_TOKEN = re.compile(rf"-?(?:{_DURATION}|{_NUMBER}(?!\w))|\w+|\S")
_BAR = re.compile(r"%\||\[\d+:\d\d|[=#\u2501\u2588]{3}|[-.=>]{9}|^\W*$")
_CONTROL = re.compile(r"(\r|\n|\x1b\[[\d;?]*[A-Za-z])")


class Difference(NamedTuple):
    """None stands for a line that one run lacks. `is_noise` if it says nothing of the backend."""

    native: str | None
    ours: str | None
    is_noise: bool


def _is_a_result(before: str, after: str) -> bool:
    """Whether a line that is overwritten is more than an earlier state, or a progress bar."""
    words = [re.findall(r"[^\W\d]+", _without_measurements(line)) for line in (before, after)]
    return bool(before.strip()) and words[0] != words[1] and not _BAR.search(before)


def screen(printed: str) -> list[str]:
    """Its lines. Of one that is redrawn, only the last state counts: how many there are depends on
    the time that they take."""
    rows, row, starts_over = [[""]], 0, False
    for piece in filter(None, _CONTROL.split(printed)):
        if piece == "\r":
            starts_over = True
        elif piece == "\n":
            row, starts_over = row + 1, True
            rows += [[""]] * (row == len(rows))
        elif up := re.fullmatch(r"\x1b\[(\d*)A", piece):
            row = max(row - int(up[1] or 1), 0)
        elif not _CONTROL.fullmatch(piece):
            states = rows[row]
            if starts_over and states[-1] and _is_a_result(states[-1], piece):
                states.append("")
            states[-1], starts_over = piece if starts_over else states[-1] + piece, False
    lines = [state for states in rows for state in states]
    while lines and not lines[-1].strip():
        lines.pop()
    return lines


def _are_close(first: str, second: str) -> bool:
    """Rounding can put two close numbers one apart in their last digit. With under two decimals,
    as in "3." or "0.5", that would excuse too much."""
    exponent = max(int(Decimal(text).as_tuple().exponent) for text in (first, second))
    slack = 1.01 * 10.0**exponent if exponent < -1 else 0
    return math.isclose(float(first), float(second), rel_tol=TOLERANCE, abs_tol=slack)


def _words(line: str) -> list[str]:
    """Its text without spaces, which pad the columns of a tensor, and its fractions, in turn."""
    return ["".join(part.split()) for part in _FRACTION.split(line)]


def _agree(first: str, second: str) -> bool:
    if first == second:
        return True
    ours, theirs = _words(first), _words(second)
    return ours[::2] == theirs[::2] and all(map(_are_close, ours[1::2], theirs[1::2]))


def _without_measurements(line: str) -> str:
    return _MEASUREMENT.sub(" ~ ", " ".join(line.split()))


def _is_noise(native: str, ours: str, again: str | None) -> bool:
    """Whether they differ only in measurements, and in words that differ in `again` too."""
    lines = [_without_measurements(line) for line in (native, ours, again or native)]
    if _agree(*lines[:2]):
        return True
    tokens = [_TOKEN.findall(line) for line in lines]
    return len(set(map(len, tokens))) == 1 and all(
        _agree(first, own) or not (_agree(first, second) or own.lower() in ("nan", "inf"))
        for first, own, second in zip(*tokens, strict=True)
    )


def _pairs(first: Sequence[str], second: Sequence[str]) -> Iterator[tuple[int | None, int | None]]:
    """The numbers of the lines that correspond."""
    if len(first) == len(second):  # a time in whole units would lead the matcher astray
        yield from enumerate(range(len(first)))
        return
    ours, theirs = (
        ["#".join(_words(_without_measurements(line))[::2]) for line in lines]
        for lines in (first, second)
    )
    matcher = difflib.SequenceMatcher(None, ours, theirs)
    for _, start, stop, other_start, other_stop in matcher.get_opcodes():
        yield from zip_longest(range(start, stop), range(other_start, other_stop))


def differences(
    native: Sequence[str], ours: Sequence[str], again: Sequence[str] = ()
) -> list[Difference]:
    """`again` is what a second native run printed, if there was one."""
    repeated = {i: again[j] for i, j in _pairs(native, again) if j is not None} if again else {}
    found = []
    for i, j in _pairs(native, ours):
        first, own = None if i is None else native[i], None if j is None else ours[j]
        if first is None or own is None:
            found.append(Difference(first, own, is_noise=False))
        elif not _agree(first, own):
            found.append(Difference(first, own, _is_noise(first, own, repeated.get(i))))
    return found

"""The report as a short text."""

from collections.abc import Sequence

from eagerbackend._report import findings
from eagerbackend._report.tally import Tally

_MOST_LINES_OF_A_KIND = 3
_MOST_KERNELS = 5


def columns(rows: Sequence[Sequence[str]]) -> str:
    """The first is set to the left, and the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ([row[0].ljust(first), *map(str.rjust, row[1:], widths)] for row in rows)
    return "\n".join("  ".join(cells).rstrip() for cells in lines)


def _entry(one: findings.Finding) -> str:
    lines = [f"{one.kind} at {one.place}: {one.times:,} x, {one.time}", one.source]
    lines += [f"why: {one.reason}", f"try: {one.remedy}"]
    return "\n    ".join(filter(None, lines))


def render(tally: Tally, total: float) -> str:
    parts = [f"eagerbackend report, over {findings.duration(total)}"]
    parts.append(columns([findings.TIME_HEADER, *findings.times(tally, total)]))
    parts.append("\n".join(map(_entry, findings.findings(tally, _MOST_LINES_OF_A_KIND))))
    if kernels := findings.hottest(tally, _MOST_KERNELS):
        parts.append(columns([findings.KERNEL_HEADER, *kernels]))
    return "\n\n".join(filter(None, parts))

"""The report as one HTML page. It is built as a tree, so that no text can become markup."""

import importlib.resources
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from eagerbackend._core.timeline import ACTIVITIES
from eagerbackend._report import findings
from eagerbackend._report.tally import Tally

_MOST_LINES_OF_A_KIND = 10
_MOST_KERNELS = 20
_LINE_HEADER = "Kind", "Line", "Count", "Time", "Reason and remedy"
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_WIDTH, _LANE, _TICKS = 1000, 24, 4


def _add(parent: Element, tag: str, text: str = "", /, **attributes: object) -> Element:
    named = {name.rstrip("_").replace("_", "-"): str(value) for name, value in attributes.items()}
    child = SubElement(parent, tag, named)
    child.text = text
    return child


def _section(body: Element, title: str, note: str) -> None:
    _add(body, "h2", title)
    _add(body, "p", note, class_="note")


def _table(
    body: Element, name: str, header: Sequence[str], rows: Sequence[Sequence[str]]
) -> Element:
    table = _add(_add(body, "div", class_="scrolls"), "table", class_=name)
    for tag, cells in (("th", header), *(("td", row) for row in rows)):
        row = _add(table, "tr")
        for cell in cells:
            _add(row, tag, cell)
    return table


def _timeline(body: Element, tally: Tally, total: float) -> None:
    chart, width = _add(body, "div", class_="timeline"), _WIDTH * tally.slice_seconds / total
    for number, activity in enumerate(ACTIVITIES):
        _add(chart, "span", activity)
        box = {"viewBox": f"0 0 {_WIDTH} {_LANE}", "preserveAspectRatio": "none"}
        lane = _add(chart, "svg", class_=f"lane{number}", role="img", aria_label=activity, **box)
        for position, spent in enumerate(tally.slices):
            own = {name: seconds for (kind, name), seconds in spent.items() if kind == activity}
            if own:
                share = min(sum(own.values()) / tally.slice_seconds, 1)
                left, height = position * width, max(share * _LANE, 1)
                sides = {"x": left, "y": _LANE - height, "width": width, "height": height}
                bar = _add(lane, "rect", **{side: f"{n:.2f}" for side, n in sides.items()})
                when = findings.duration(position * tally.slice_seconds)
                busiest = max(own, key=own.__getitem__) or activity
                _add(bar, "title", f"at {when}, {share:.0%}: {busiest}")
    _add(chart, "span")
    axis = _add(chart, "div", class_="axis")
    for tick in range(_TICKS + 1):
        _add(axis, "span", findings.duration(total * tick / _TICKS))


def _lines(body: Element, tally: Tally) -> None:
    table = _table(body, "lines", _LINE_HEADER, [])
    for one in findings.findings(tally, _MOST_LINES_OF_A_KIND):
        row = _add(table, "tr")
        _add(row, "td", one.kind)
        _add(_add(row, "td", one.place), "code", one.source)
        _add(row, "td", f"{one.times:,}")
        _add(row, "td", one.time)
        _add(_add(row, "td", one.reason), "div", one.remedy, class_="note")


def render(tally: Tally, total: float) -> str:
    page = Element("html", lang="en")
    head, body = _add(page, "head"), _add(page, "body")
    _add(head, "meta", charset="utf-8")
    _add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    _add(head, "meta", http_equiv="Content-Security-Policy", content=_POLICY)
    _add(head, "title", "eagerbackend report")
    _add(head, "style", importlib.resources.files(__package__).joinpath("page.css").read_text())
    _add(body, "h1", f"eagerbackend report, over {findings.duration(total)}")
    _table(body, "figures", findings.TIME_HEADER, findings.times(tally, total))
    _section(
        body, "Timeline", "A bar's height is its share of that moment. Point at it for a name."
    )
    _timeline(body, tally, total)
    _section(body, "Lines", "A flush's time is its own cost, without that of its kernels.")
    _lines(body, tally)
    _section(body, "Kernels", "Each is named after its ops. Data in a cache can pass 100%.")
    _table(body, "figures", findings.KERNEL_HEADER, findings.hottest(tally, _MOST_KERNELS))
    return f"<!DOCTYPE html>\n{tostring(page, encoding='unicode', method='html')}\n"

"""The public face of the report."""

import os
import time
from pathlib import Path

from eagerbackend._core import timeline
from eagerbackend._report import page, table
from eagerbackend._report.tally import Tally
from eagerbackend._runtime.flush import run_all


class Report:
    """Watches a ``with`` block. Afterwards it prints as a table, and can be saved as a page."""

    def __init__(self) -> None:
        self._tally, self._total = Tally(), 0.0

    def __enter__(self) -> "Report":
        if self._tally in timeline.listeners:
            raise RuntimeError("this report is already watching a block")
        run_all("report")  # so that the block is charged with its own ops, and with all of them
        self._tally, self._total = Tally(), 0.0
        timeline.listeners.append(self._tally)
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        try:
            if failure is None:
                run_all("report")
        finally:
            self._total = time.perf_counter() - self._tally.started
            if self._tally in timeline.listeners:  # not in a forked child
                timeline.listeners.remove(self._tally)

    @property
    def seconds(self) -> dict[str, float]:
        """In kernels, library calls, fallbacks, transfers, compiling and recording."""
        return dict(self._tally.seconds)

    def __repr__(self) -> str:
        if not self._total:
            return "<report of a block that has not ended>"
        return table.render(self._tally, self._total)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page, with a timeline."""
        if not self._total:
            raise RuntimeError("a report is ready once its `with` block has ended")
        Path(path).expanduser().write_text(
            page.render(self._tally, self._total), "utf-8", "replace"
        )


def report() -> Report:
    """As a ``with`` block, find where the time goes, and which lines hold the backend back."""
    return Report()

"""Lets threads that share torch's generator use it in a fixed order, so that a seed still decides
their results, and activation checkpoints replay the numbers that they drew."""

import threading
from collections.abc import Sequence

_thread = threading.local()


def draw_after(others: Sequence[threading.Event]) -> None:
    _thread.predecessors = others


def wait_for_turn() -> None:
    for finished in getattr(_thread, "predecessors", ()):
        finished.wait()

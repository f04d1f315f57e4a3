"""Counters of what ran where."""

import copy
import logging
from dataclasses import dataclass, field

log = logging.getLogger("eagerbackend")


@dataclass(repr=False)
class Stats:
    """What the backend has done since the last `reset_stats`."""

    compiled_ops: int = 0
    fallback_ops: dict[str, int] = field(default_factory=dict)
    launches: int = 0
    compiles: int = 0
    cache_hits: int = 0
    bytes_to_device: int = 0
    bytes_to_host: int = 0
    compile_seconds: float = 0.0
    fallback_reasons: dict[str, str] = field(default_factory=dict)
    flush_reasons: dict[str, int] = field(default_factory=dict)
    library_calls: dict[str, int] = field(default_factory=dict)

    def __repr__(self) -> str:
        fallbacks = sorted(self.fallback_ops.items(), key=lambda item: -item[1])
        rows = [
            ("compiled ops", f"{self.compiled_ops:,}", ""),
            ("library calls", f"{sum(self.library_calls.values()):,}", ""),
            *((f"  {op}", f"{n:,}", "") for op, n in self.library_calls.items()),
            ("fallback ops", f"{sum(self.fallback_ops.values()):,}", ""),
            *((f"  {op}", f"{n:,}", self.fallback_reasons[op]) for op, n in fallbacks),
            ("flushes", f"{sum(self.flush_reasons.values()):,}", ""),
            *((f"  {reason}", f"{n:,}", "") for reason, n in self.flush_reasons.items()),
            ("launches", f"{self.launches:,}", ""),
            ("compiles", f"{self.compiles:,}", f"{self.compile_seconds:.1f} s"),
            ("cache hits", f"{self.cache_hits:,}", ""),
            ("bytes to device", f"{self.bytes_to_device:,}", ""),
            ("bytes to host", f"{self.bytes_to_host:,}", ""),
        ]
        left, right = (max(len(row[column]) for row in rows) for column in (0, 1))
        return "\n".join(f"{a:<{left}}  {b:>{right}}  {c}".rstrip() for a, b, c in rows)


counters = Stats()


def count_fallback(op: str, reason: str) -> None:
    counters.fallback_ops[op] = counters.fallback_ops.get(op, 0) + 1
    if counters.fallback_reasons.get(op) != reason:
        counters.fallback_reasons[op] = reason
        log.debug("%s runs on native torch: %s", op, reason)


def count_library_call(op: str) -> None:
    counters.library_calls[op] = counters.library_calls.get(op, 0) + 1


def stats() -> Stats:
    """Return a snapshot of the counters. Pending ops are counted when they run."""
    return Stats(**{name: copy.copy(value) for name, value in vars(counters).items()})


def reset_stats() -> None:
    """Set every counter to zero."""
    vars(counters).update(vars(Stats()))

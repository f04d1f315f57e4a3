"""The entries of torch's three databases, in one form."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tests.conformance import modules, optimizers, samples


class Entry(NamedTuple):
    """`trials(dtype)` yields its trials. `decorators` may hold torch's own tolerances for it."""

    name: str
    dtypes: list
    trials: Callable
    decorators: Sequence = ()


_SOURCES = {"ops": samples, "modules": modules, "optimizers": optimizers}
NAMES = {database: list(source.ENTRIES) for database, source in _SOURCES.items()}
ENTRIES = {
    name: Entry(
        name,
        source.dtypes_of(info),
        functools.partial(source.trials, info),
        info.decorators if source is samples else (),  # the others' are for other comparisons
    )
    for source in _SOURCES.values()
    for name, info in source.ENTRIES.items()
}
assert len(ENTRIES) == sum(map(len, NAMES.values())), "two databases use one name"

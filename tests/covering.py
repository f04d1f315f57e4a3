"""Which cases of parametrised tests `make test` runs. `make test-long` runs the others.

On `cpu`, a test keeps enough cases for each value of each parameter to come up. Other devices are
slower. There a test that is for GPUs alone keeps one case, and a file's other tests keep one
between them, so that each family of ops comes up on each device.
"""

from collections import Counter, defaultdict

import pytest

DEVICE_PARAMETERS = "device", "gpu"


def long_except(kept, values):
    """For a test that is too slow for `make test` to take each of the values."""
    assert set(kept) <= set(values)
    return [
        pytest.param(value, marks=() if value in kept else pytest.mark.long) for value in values
    ]


def parameters_of(case):
    return case.callspec.params if hasattr(case, "callspec") else {}


def device_of(case):
    given = parameters_of(case)
    return next((given[name] for name in DEVICE_PARAMETERS if name in given), "cpu")


def values_of(case):
    """Names that are parametrised together count as one, so that each of their rows comes up."""
    values = {name: id(value) for name, value in parameters_of(case).items()}
    for mark in case.iter_markers("parametrize"):
        names = mark.args[0]
        names = names.replace(",", " ").split() if isinstance(names, str) else names
        values[tuple(names)] = tuple(values.pop(name) for name in names)
    return set(values.items())


def covering_set(cases):
    """Among cases that add equally many values, the one whose values have come up least."""
    values, uses, chosen = {case: values_of(case) for case in cases}, Counter(), []
    while not chosen or any(uses[value] == 0 for own in values.values() for value in own):
        best = min(cases, key=lambda case: sorted(uses[value] for value in values[case]))
        uses.update(values[best])
        chosen.append(best)
    return chosen


def main_case(cases):
    """A file starts with its main test, and a list of sizes goes from trivial to slow."""
    first = [case for case in cases if case.originalname == cases[0].originalname]
    return first[len(first) // 2]


def mark_the_rest_long(cases):
    groups = defaultdict(list)
    for case in cases:
        if not any(map(case.get_closest_marker, ("long", "quick", "every_case"))):
            device = device_of(case)
            is_own_group = device == "cpu" or "gpu" in parameters_of(case)
            groups[case.path, is_own_group and case.originalname, device].append(case)
    for (_, _, device), group in groups.items():
        kept = covering_set(group) if device == "cpu" else [main_case(group)]
        for case in set(group) - set(kept):
            case.add_marker(pytest.mark.long)

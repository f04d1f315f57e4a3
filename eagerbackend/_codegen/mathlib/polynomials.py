"""Orthogonal polynomials by their recurrences, for a degree that is data."""

from collections.abc import Callable

from eagerbackend._codegen.builder import Reg

# The next one, from x, the present degree, and the last two.
Recurrence = Callable[[Reg, Reg, Reg, Reg], Reg]
RECURRENCES: dict[str, Recurrence] = {
    "chebyshev": lambda x, k, older, newer: (x + x) * newer - older,
    "hermite_h": lambda x, k, older, newer: (x + x) * newer - (k + k) * older,
    "hermite_he": lambda x, k, older, newer: x * newer - k * older,
    "laguerre": lambda x, k, older, newer: ((k + k + (1.0 - x)) * newer - k * older) / (k + 1.0),
    "legendre": lambda x, k, older, newer: ((k + k + 1.0) * x * newer - k * older) / (k + 1.0),
}


def recur(recurrence: Recurrence, x: Reg, first: Reg, degree: Reg) -> Reg:
    """From that of degree 0, which is 1, and the `first`. Once it is NaN it stays so."""
    x, first, degree = x.code.unify(x, first, degree)

    def step(k: Reg, older: Reg, newer: Reg) -> list[Reg]:
        return [k + 1, newer, recurrence(x, k.to(x.element), older, newer)]

    start = degree.like(1), x.like(1.0), first
    last = x.code.repeat(lambda k, _, newer: (k < degree) & newer.eq(newer), step, *start)[2]
    return (degree > 0).pick(last, degree.eq(0).pick(x.like(1.0), 0.0))

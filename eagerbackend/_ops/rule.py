"""The registry of rules, and what a rule is given to work with."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from eagerbackend._core.dtypes import FLOATS, TORCH_NAMES, widened
from eagerbackend._core.errors import NoKernel
from eagerbackend._core.target import Target
from eagerbackend._ir.trace import Trace
from eagerbackend._ir.value import Value, broadcast_shapes


class Bound(NamedTuple):
    """The values that an operand, which is an index, may have."""

    operand: int
    start: int
    stop: int
    ignored: int | None


@dataclass(eq=False)
class Call(Trace):
    """One signature of an op. Native torch has accepted it, and gave results of `dtypes`.

    `result(position, shape)` is the memory of a result, for rules that write it piece by piece.
    `shapes` are the results' real shapes only under `exact_probe`.
    `common` is the dtype that the first two operands promote to.
    """

    dtypes: Sequence[str | None]
    shapes: Sequence[tuple[int, ...]]
    common: str
    result: Callable[[int, Sequence[int]], Value]
    target: Target
    is_wide: bool
    has_complex_result: bool

    def __post_init__(self) -> None:
        super().__init__(self.target, is_wide=self.is_wide)
        self.forbidden: list[Value] = []
        self.bounds: list[Bound] = []
        self.scalars_must_be_positive = False
        self.takes_any_scalars = False
        self.is_heavy = False  # as a contraction is, so that a long chain is planned link by link

    @property
    def dtype(self) -> str:
        assert self.dtypes[0] is not None
        return self.dtypes[0]

    def forbid(self, condition: Value) -> None:
        """Native torch raises if `condition` holds anywhere, so it is checked at each call."""
        self.forbidden.append(condition)

    def doubt_nonpositive_scalars(self) -> None:
        """Have native torch judge each call with a scalar that is zero or negative."""
        self.scalars_must_be_positive = True

    def accumulator(self, dtype: str) -> str:
        """A CPU sums floats in float64. A GPU may lack it, and compensates its sums instead."""
        return "f64" if dtype in FLOATS and self.target.is_host else widened(dtype)

    def sum(self, value: Value, dims: Sequence[int]) -> Value:
        return self.reduce("sum", value.to(self.accumulator(value.dtype)), dims)

    def extreme(self, kind: str, value: Value, dims: Sequence[int]) -> Value:
        return self.reduce(kind, value.promoted(), dims)


@dataclass(frozen=True)
class Rule:
    """`lower(call, *arguments)` gets tensors and run-time scalars as values, the rest as given.

    constants: for a scalar argument, the values that get their own kernel; None for all values.
    pointwise: each result element depends only on the operands' elements at the same place.
    exact_probe: sizes are related by arithmetic, so only `shapes` can allow shrunken operands.
    has_indices: its integer operands are places, so it is tried on zeros. The next implies it.
    native_on_host: on the host, torch's own kernel is faster and costs no transfer.
    beats_native: given the target and a call's positional arguments, whether that is an exception.
    """

    lower: Callable[..., Any]
    constants: Mapping[str, Collection[float] | None] = field(default_factory=dict)
    pointwise: bool = False
    exact_probe: bool = False
    has_indices: bool = False
    native_on_host: bool = False
    beats_native: Callable[..., bool] | None = None


# By "name" or "name.overload". The in-place and out= forms of an op share its rule.
RULES: dict[str, Rule] = {}

F = TypeVar("F", bound=Callable[..., Any])


def rule(names: str, **traits: Any) -> Callable[[F], F]:
    def register(lower: F) -> F:
        RULES.update(dict.fromkeys(names.split(), Rule(lower, **traits)))
        return lower

    return register


gpu_rule = functools.partial(rule, native_on_host=True)


def require(condition: object, reason: str) -> None:
    if not condition:
        raise NoKernel(reason)


def require_dtype(dtype: str, allowed: Collection[str]) -> None:
    require(dtype in allowed, f"there is no kernel for {TORCH_NAMES[dtype]}")


def pointwise(
    names: str,
    dtypes: Collection[str],
    formula: Callable[..., Any],
    *,
    exact_scalars: bool = False,
    doubts_scalars: bool = False,
    stepwise: bool = False,
    with_call: bool = False,
    constants: Mapping[str, Collection[float] | None] | None = None,
) -> None:
    """Register an elementwise op whose operands are first promoted to one of `dtypes`.

    Half types are computed in float32 and rounded once, unless `stepwise`. Python numbers are
    rounded to the half type first, unless `exact_scalars`. Both follow torch's CPU kernels.
    """

    def lower(call: Call, *args: Any, **kwargs: Any) -> Any:
        common = call.common if call.dtype == "bool" else call.dtype
        require_dtype(common, dtypes)
        if doubts_scalars:
            call.doubt_nonpositive_scalars()
        work = common if stepwise else widened(common)
        shape = broadcast_shapes(*(arg.shape for arg in args if isinstance(arg, Value)))

        def promoted(arg: Any) -> Any:
            if not isinstance(arg, Value):
                return arg
            exact = exact_scalars and arg.op == "argument"  # a 0-d tensor is promoted like any
            return arg.to(work) if exact else arg.to(common).to(work)

        operands = [call] * with_call + [promoted(arg) for arg in args]
        result = formula(*operands, **{name: promoted(arg) for name, arg in kwargs.items()})
        if isinstance(result, tuple):
            return tuple(value.expand(shape) for value in result)
        return result.expand(shape)

    rule(names, pointwise=True, constants=constants or {})(lower)


def dims_of(value: Value, dim: int | Sequence[int] | None) -> list[int]:
    """The dimensions that an aten `dim` argument names; none named means all."""
    named = [dim] if isinstance(dim, int) else dim or range(value.rank)
    return sorted(d % value.rank for d in named) if value.rank else []

"""Symbolic arrays. Op rules compute with them, and the expressions they build become kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from eagerbackend._core import system
from eagerbackend._core.dtypes import FLOATS, HALVES, ITEMSIZE, bits_of, finite_range, widened
from eagerbackend._core.errors import NoKernel
from eagerbackend._ir.step import IndexMap, contiguous_strides

Shape = tuple[int, ...]
Number = bool | int | float

_COMPARISONS = ("eq", "ne", "lt", "le")
_ON_BOOLS = {"add": "or", "mul": "and"}


def _operator(op: str, *, swap: bool = False) -> Callable[[Value, Operand], Value]:
    return lambda self, other: apply(op, other, self) if swap else apply(op, self, other)


class Value:
    """An expression with a shape. Operands broadcast, but their dtypes must already agree."""

    __slots__ = ("args", "attr", "dtype", "op", "shape")

    def __init__(
        self, op: str, dtype: str, shape: Shape, args: tuple[Value, ...] = (), attr: Any = None
    ) -> None:
        self.op, self.dtype, self.shape, self.args, self.attr = op, dtype, shape, args, attr

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __gt__ = _operator("lt"), _operator("lt", swap=True)
    __le__, __ge__ = _operator("le"), _operator("le", swap=True)
    eq, ne = _operator("eq"), _operator("ne")

    def __neg__(self) -> Value:
        return apply("neg", self) if self.is_float else 0 - self

    def __invert__(self) -> Value:
        return apply("not", self)

    def __abs__(self) -> Value:
        if self.dtype in ("u8", "bool"):
            return self
        return apply("abs", self) if self.is_float else where(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("a symbolic value has no truth value: use `where`")

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    @property
    def rank(self) -> int:
        return len(self.shape)

    def like(self, value: Operand) -> Value:
        return value if isinstance(value, Value) else constant(value, self.dtype)

    def to(self, dtype: str) -> Value:
        """Convert as native torch does."""
        if self.op == "argument":
            return self._as_scalar(dtype)
        if dtype == self.dtype:
            return self
        if {dtype, self.dtype} & HALVES and "f32" not in (dtype, self.dtype):
            return self.to("f32").to(dtype)
        if dtype == "bool":
            return self.ne(0)
        if self.is_float and dtype not in FLOATS:
            return self._truncated(dtype)
        return Value("cast", dtype, self.shape, (self,))

    def widened(self) -> Value:
        return self.to(widened(self.dtype))

    def promoted(self) -> Value:
        """In a type of at least 32 bits, as sums, products and extremes need it."""
        return self.widened() if self.is_float or self.dtype == "i64" else self.to("i32")

    def _as_scalar(self, dtype: str) -> Value:
        """The host converts a Python number, so a float32 kernel needs no float64."""
        if dtype in FLOATS:
            passed = widened(dtype)
        elif self.is_float or (dtype == "bool" and self.dtype != "bool"):
            passed = self.dtype
        else:
            passed = "i64" if dtype == "i64" else "i32"
        return Value("scalar", passed, self.shape, attr=self.attr).to(dtype)

    def _truncated(self, dtype: str) -> Value:
        """Out of range, LLVM's conversion is undefined. Torch gives what its processor does."""
        # Torch makes a uint8 of an int64. Past 32 bits, the low byte of a float32 is zero anyway.
        through = "i64" if dtype == "i64" or (dtype, self.dtype) == ("u8", "f64") else "i32"
        lowest, highest = finite_range(through)
        inside = abs(self) < -float(lowest)
        converted = Value("cast", through, self.shape, (where(inside, self, 0.0),))
        if not system.CASTS_SATURATE:
            return where(inside, converted, lowest).to(dtype)
        is_above = self >= (2.0**63 if dtype == "u8" else -float(lowest))
        return where(is_above, highest, where(self <= float(lowest), lowest, converted)).to(dtype)

    def bitcast(self, dtype: str) -> Value:
        assert ITEMSIZE[dtype] == ITEMSIZE[self.dtype]
        return Value("bitcast", dtype, self.shape, (self,))

    def bits(self) -> Value:
        return self.bitcast(bits_of(self.dtype))

    def viewed(self, shape: Sequence[int], change: Callable[[IndexMap], IndexMap]) -> Value:
        """The same expression over another iteration space, with each index map changed."""
        shape, done = tuple(shape), dict[Value, Value]()

        def visit(value: Value) -> Value:
            if value not in done:
                attr = value.attr
                if isinstance(attr, IndexMap):
                    attr = change(broadcast_map(value, self.shape))
                args = tuple(map(visit, value.args))
                done[value] = Value(value.op, value.dtype, shape, args, attr)
            return done[value]

        return visit(self)

    def expand(self, shape: Sequence[int]) -> Value:
        if tuple(shape) == self.shape:
            return self
        if broadcast_shapes(self.shape, tuple(shape)) != tuple(shape):
            raise NoKernel("the shapes do not broadcast")
        return self.rearranged(shape, range(self.rank - len(shape), self.rank))

    def rearranged(self, shape: Sequence[int], sources: Sequence[int]) -> Value:
        """Dimension `d` of the result runs along `sources[d]`, or repeats if that is negative."""

        def change(old: IndexMap) -> IndexMap:
            return old._replace(strides=tuple(old.strides[d] if d >= 0 else 0 for d in sources))

        return self.viewed(shape, change)

    def permute(self, *order: int) -> Value:
        return self.rearranged([self.shape[dim] for dim in order], order)

    def unsqueeze(self, *dims: int) -> Value:
        """`dims` are positions in the result."""
        rank, rest = self.rank + len(dims), iter(range(self.rank))
        sources = [-1 if d in dims or d - rank in dims else next(rest) for d in range(rank)]
        return self.rearranged([self.shape[d] if d >= 0 else 1 for d in sources], sources)

    def squeeze(self, dims: Sequence[int]) -> Value:
        return self.permute(*(dim for dim in range(self.rank) if dim not in dims))

    def along(self, dim: int, rank: int) -> Value:
        """A vector, laid along `dim` of `rank` dimensions."""
        return self.unsqueeze(*(d for d in range(rank) if d != dim))

    def windows(self, dim: int, start: int, sizes: Sequence[int], steps: Sequence[int]) -> Value:
        """Replace `dim` by several: coordinates `c` stand for ``start + sum(c * steps)``."""

        def change(access: IndexMap) -> IndexMap:
            stride, old = access.strides[dim], access.strides
            strides = (*old[:dim], *(stride * step for step in steps), *old[dim + 1 :])
            return access._replace(offset=access.offset + start * stride, strides=strides)

        return self.viewed((*self.shape[:dim], *sizes, *self.shape[dim + 1 :]), change)

    def narrow(self, dim: int, start: int, length: int, step: int = 1) -> Value:
        return self.windows(dim, start, [length], [step])

    def unflatten(self, dim: int, sizes: Sequence[int]) -> Value:
        return self.windows(dim, 0, sizes, contiguous_strides(sizes))

    def grouped(self, groups: int, dim: int = 1) -> Value:
        return self.unflatten(dim, (groups, self.shape[dim] // groups))

    def halves(self, dim: int) -> tuple[Value, Value]:
        size, half = self.shape[dim], self.shape[dim] // 2
        return self.narrow(dim, 0, half), self.narrow(dim, half, size - half)


Operand = Value | Number


def constant(value: Number, dtype: str) -> Value:
    """A number that is part of the kernel's code. One that may vary must be a scalar instead."""
    if dtype in HALVES:
        return constant(value, "f32").to(dtype)
    typed = float(value) if dtype in FLOATS else bool(value) if dtype == "bool" else int(value)
    return Value("const", dtype, (), attr=repr(typed))


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if size != 1 and result[dim] not in (1, size):
                raise NoKernel("the shapes do not broadcast")
            result[dim] = result[dim] if size == 1 else size
    return tuple(result)


def broadcast_map(leaf: Value, shape: Shape) -> IndexMap:
    access: IndexMap = leaf.attr
    own = (0 if size == 1 else s for size, s in zip(leaf.shape, access.strides, strict=True))
    return access._replace(strides=(0,) * (len(shape) - leaf.rank) + tuple(own))


def _same_dtype(operands: Sequence[Operand]) -> list[Value]:
    model = next(operand for operand in operands if isinstance(operand, Value))
    values = [model.like(operand) for operand in operands]
    assert all(v.dtype == model.dtype and v.op != "argument" for v in values), "cast first"
    return values


def apply(op: str, *operands: Operand) -> Value:
    """A primitive. On a half type it computes in float32 and rounds the result."""
    values = _same_dtype(operands)
    dtype = values[0].dtype
    result = "bool" if op in _COMPARISONS else dtype
    if dtype in HALVES:
        return apply(op, *(value.widened() for value in values)).to(result)
    if dtype == "bool" and op in ("lt", "le"):
        return apply(op, *(value.to("i32") for value in values))
    op = _ON_BOOLS.get(op, op) if dtype == "bool" else op
    return Value(op, result, broadcast_shapes(*(v.shape for v in values)), tuple(values))


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    a, b = _same_dtype((if_true, if_false))
    shape = broadcast_shapes(condition.shape, a.shape, b.shape)
    return Value("where", a.dtype, shape, (condition, a, b))

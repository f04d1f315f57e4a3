"""Symbolic arrays of complex numbers. Kernels see only their parts, as interleaved floats."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from eagerbackend._ir.step import IndexMap
from eagerbackend._ir.value import Operand, Shape, Value, broadcast_shapes, constant, where


@dataclass(frozen=True, eq=False)
class Complex:
    """Its arithmetic is torch's, which makes no special case of infinities."""

    real: Value
    imag: Value

    @staticmethod
    def memory(operand: int, dtype: str, shape: Sequence[int], strides: Sequence[int]) -> Complex:
        maps = (IndexMap(operand, dtype, part, tuple(2 * s for s in strides)) for part in (0, 1))
        return Complex(*(Value("load", dtype, tuple(shape), attr=index_map) for index_map in maps))

    @staticmethod
    def of(x: Complex | Operand, dtype: str) -> Complex:
        """With parts of `dtype`."""
        if isinstance(x, Complex):
            return Complex(x.real.to(dtype), x.imag.to(dtype))
        return Complex(
            x.to(dtype) if isinstance(x, Value) else constant(x, dtype), constant(0, dtype)
        )

    @property
    def parts(self) -> tuple[Value, Value]:
        return self.real, self.imag

    @property
    def shape(self) -> Shape:
        return broadcast_shapes(self.real.shape, self.imag.shape)

    def expand(self, shape: Sequence[int]) -> Complex:
        return Complex(self.real.expand(shape), self.imag.expand(shape))

    def unless(self, condition: Value, other: Complex) -> Complex:
        return Complex(
            where(condition, other.real, self.real), where(condition, other.imag, self.imag)
        )

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __mul__(self, other: Complex) -> Complex:
        (a, b), (c, d) = self.parts, other.parts
        return Complex(a * c - b * d, a * d + b * c)

    def __truediv__(self, other: Complex) -> Complex:
        """By Smith's method, which divides by the larger part first, so no square overflows."""
        (a, b), (c, d) = self.parts, other.parts
        is_flat = abs(c) >= abs(d)
        larger, smaller = where(is_flat, c, d), where(is_flat, d, c)
        ratio = smaller / larger
        scale = 1 / (larger + smaller * ratio)
        steep, flat = Complex(a * ratio + b, b * ratio - a), Complex(a + b * ratio, b - a * ratio)
        real, imag = steep.unless(is_flat, flat).parts
        by_zero = Complex(a * math.inf, b * math.inf)
        return Complex(real * scale, imag * scale).unless(c.eq(0) & d.eq(0), by_zero)

"""A small MLIR writer whose values, scalar or vector, take Python operators."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_MLIR_TYPES = {"bool": "i1", "u8": "i8", "f16": "i16", "bf16": "i16"}
# Values of arith's predicate enums: ordered (but for "ne") on floats, signed on integers.
_FLOAT_PREDICATES = {"eq": 1, "gt": 2, "ge": 3, "lt": 4, "le": 5, "ne": 13}
_INTEGER_PREDICATES = {"eq": 0, "ne": 1, "lt": 2, "le": 3, "gt": 4, "ge": 5}


def mlir_type(dtype: str) -> str:
    return _MLIR_TYPES.get(dtype, dtype)


def _binary(on_floats: str, on_integers: str, *, swap: bool = False) -> Callable[..., Reg]:
    def apply(self: Reg, other: Operand) -> Reg:
        operands = (other, self) if swap else (self, other)
        return self.code.map(f"arith.{on_floats if self.is_float else on_integers}", *operands)

    return apply


def _comparison(name: str) -> Callable[..., Reg]:
    def apply(self: Reg, other: Operand) -> Reg:
        if self.is_float:
            return self.code.compare("arith.cmpf", _FLOAT_PREDICATES[name], self, other)
        return self.code.compare("arith.cmpi", _INTEGER_PREDICATES[name], self, other)

    return apply


@dataclass(frozen=True, eq=False)
class Reg:
    """An SSA value: one `element`, or a vector of `lanes` of them."""

    code: Builder
    name: str
    element: str
    lanes: int = 1

    @property
    def type(self) -> str:
        return self.element if self.lanes == 1 else f"vector<{self.lanes}x{self.element}>"

    @property
    def is_float(self) -> bool:
        return self.element[0] == "f"

    @property
    def bits(self) -> int:
        return int(self.element[1:])

    __add__ = __radd__ = _binary("addf", "addi")
    __mul__ = __rmul__ = _binary("mulf", "muli")
    __sub__, __rsub__ = _binary("subf", "subi"), _binary("subf", "subi", swap=True)
    __truediv__, __rtruediv__ = _binary("divf", ""), _binary("divf", "", swap=True)
    __floordiv__, __mod__ = _binary("", "divui"), _binary("", "remui")
    __and__, __or__, __xor__ = _binary("", "andi"), _binary("", "ori"), _binary("", "xori")
    __lshift__, __rshift__ = _binary("", "shli"), _binary("", "shrsi")
    shift_right_unsigned = _binary("", "shrui")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("lt", "le", "gt", "ge"))
    eq, ne = map(_comparison, ("eq", "ne"))

    def __neg__(self) -> Reg:
        return self.code.map("arith.negf", self) if self.is_float else 0 - self

    def __invert__(self) -> Reg:
        return self ^ -1

    def __abs__(self) -> Reg:
        return self.code.map("math.absf", self) if self.is_float else (self < 0).pick(-self, self)

    def like(self, value: Operand) -> Reg:
        return value if isinstance(value, Reg) else self.code.const(value, self.element, self.lanes)

    def pick(self, if_true: Operand, if_false: Operand) -> Reg:
        a, b = self.code.unify(if_true, if_false)
        return self.code.map("arith.select", self, a, b, result=a.element)

    def at_most(self, limit: Operand) -> Reg:
        """The smaller of the two; a NaN in `self` stays."""
        return (self > limit).pick(limit, self)

    def at_least(self, limit: Operand) -> Reg:
        return (self < limit).pick(limit, self)

    def fma(self, factor: Operand, addend: Operand) -> Reg:
        return self.code.map("math.fma", self, factor, addend)

    def floor(self) -> Reg:
        return self.code.map("math.floor", self)

    def bitcast(self, element: str) -> Reg:
        return self.code.map("arith.bitcast", self, result=element)

    def to(self, element: str, *, signed: bool = True) -> Reg:
        if element == self.element:
            return self
        wider = element != "index" and self.element != "index" and int(element[1:]) > self.bits
        if "index" in (element, self.element):
            op = "index_cast"
        elif element[0] == "f":
            op = ("extf" if wider else "truncf") if self.is_float else "sitofp"
        elif self.is_float:
            op = "fptosi"
        else:
            op = ("extsi" if signed and self.bits > 1 else "extui") if wider else "trunci"
        return self.code.map(f"arith.{op}", self, result=element)

    def spread(self, lanes: int) -> Reg:
        if lanes == self.lanes:
            return self
        return self.code.op("vector.broadcast", [self], self.element, lanes)

    def shuffle(self, other: Reg, picks: Sequence[int]) -> Reg:
        text = f"vector.shuffle {self.name}, {other.name} {list(picks)} : {self.type}, {other.type}"
        return self.code.define(text, self.element, len(picks))

    def any(self) -> Reg:
        if self.lanes == 1:
            return self
        return self.code.define(f"vector.reduction <or>, {self.name} : {self.type} into i1", "i1")


Operand = Reg | float | int


class Builder:
    """Collects the lines of one function body."""

    def __init__(self) -> None:
        self._constants: dict[str, Reg] = {}
        self._lines: list[str] = []
        self._names = (f"%r{i}" for i in itertools.count())

    def text(self) -> str:
        hoisted = [f"{reg.name} = {line}" for line, reg in self._constants.items()]
        return "\n".join(hoisted + self._lines)

    def line(self, text: str) -> None:
        self._lines.append(text)

    def fresh(self, element: str, lanes: int = 1) -> Reg:
        return Reg(self, next(self._names), element, lanes)

    def define(self, text: str, element: str, lanes: int = 1) -> Reg:
        result = self.fresh(element, lanes)
        self.line(f"{result.name} = {text}")
        return result

    def at_entry(self, text: str, element: str, lanes: int = 1) -> Reg:
        """Define a value once, at the top of the function."""
        if text not in self._constants:
            self._constants[text] = self.fresh(element, lanes)
        return self._constants[text]

    def const(self, value: Any, element: str, lanes: int = 1) -> Reg:
        kind = element if lanes == 1 else f"vector<{lanes}x{element}>"
        literal = _literal(value, element)
        if lanes > 1:
            return self.at_entry(f"arith.constant dense<{literal}> : {kind}", element, lanes)
        suffix = "" if element == "i1" else f" : {kind}"
        return self.at_entry(f"arith.constant {literal}{suffix}", element)

    def op(
        self, name: str, operands: Sequence[Reg], element: str, lanes: int = 1, props: str = ""
    ) -> Reg:
        """Write an op in MLIR's generic syntax, which differs least between MLIR releases."""
        result = self.fresh(element, lanes)
        self.line(f"{result.name} = {_generic(name, operands, props)} -> {result.type}")
        return result

    def effect(self, name: str, operands: Sequence[Reg], props: str = "") -> None:
        self.line(f"{_generic(name, operands, props)} -> ()")

    def unify(self, *operands: Operand) -> list[Reg]:
        regs = [operand for operand in operands if isinstance(operand, Reg)]
        widest = max(regs, key=lambda reg: reg.lanes)
        return [widest.like(operand).spread(widest.lanes) for operand in operands]

    def map(self, name: str, *operands: Operand, result: str = "", props: str = "") -> Reg:
        """An elementwise op; numbers and scalars are broadcast."""
        regs = self.unify(*operands)
        return self.op(name, regs, result or regs[0].element, regs[0].lanes, props)

    def compare(self, name: str, predicate: int, a: Operand, b: Operand) -> Reg:
        return self.map(name, a, b, result="i1", props=f"predicate = {predicate} : i64")

    @contextlib.contextmanager
    def each(
        self, start: Operand, stop: Operand, step: Operand = 1, carried: list[Reg] | None = None
    ) -> Iterator[Reg]:
        """The block is the body of a loop, and gets its counter. It replaces the items of `carried`
        with their values for the next turn. After the block they are the loop's results."""
        (start, stop, step), carried = self.unify(start, stop, step), carried or []
        counter = self.fresh(start.element)
        inner, results = self._copies(carried), self._copies(carried)
        header = f"scf.for {counter.name} = {start.name} to {stop.name} step {step.name}"
        if carried:
            header += f" iter_args({_bind(inner, carried)}) -> ({_types(carried)})"
        self.line(f"{_assign(results)}{header} : {start.type} {{")
        carried[:] = inner
        yield counter
        self._close(carried)
        carried[:] = results

    def branch(
        self,
        condition: Reg,
        then: Callable[[], Sequence[Reg]],
        otherwise: Callable[[], Sequence[Reg]] = tuple,
    ) -> list[Reg]:
        header = len(self._lines)
        self.line("")
        values = then()
        self._close(values, "} else {")
        self._close(otherwise())
        results = self._copies(values)
        self._lines[header] = f"{_assign(results)}scf.if {condition.name} -> ({_types(values)}) {{"
        return results

    def either(
        self, condition: Reg, then: Callable[[], Any], otherwise: Callable[[], Any] = tuple
    ) -> None:
        self.line(f"scf.if {condition.name} -> () {{")
        then()
        self._close((), "} else {")
        otherwise()
        self._close(())

    def repeat(
        self,
        condition: Callable[..., Reg],
        body: Callable[..., Sequence[Reg]],
        *carried: Reg,
    ) -> list[Reg]:
        """``while any(condition(*carried)): carried = body(*carried)``, frozen lane by lane."""
        values = self.unify(*carried)
        with self._while(lambda *values: condition(*values).any(), values):
            active = condition(*values)
            values[:] = [active.pick(*pair) for pair in zip(body(*values), values, strict=True)]
        return values

    @contextlib.contextmanager
    def _while(self, condition: Callable[..., Reg], carried: list[Reg]) -> Iterator[None]:
        before, after, results = (self._copies(carried) for _ in range(3))
        types = _types(carried)
        bound = _bind(before, carried)
        self.line(f"{_assign(results)}scf.while ({bound}) : ({types}) -> ({types}) {{")
        self.line(f"scf.condition({condition(*before).name}) {_names(before)} : {types}")
        self.line("} do {\n^bb0(" + ", ".join(f"{r.name}: {r.type}" for r in after) + "):")
        carried[:] = after
        yield
        self._close(carried)
        carried[:] = results

    def _copies(self, regs: Sequence[Reg]) -> list[Reg]:
        return [self.fresh(reg.element, reg.lanes) for reg in regs]

    def _close(self, values: Sequence[Reg], closing: str = "}") -> None:
        self.line(f"scf.yield {_names(values)} : {_types(values)}" if values else "scf.yield")
        self.line(closing)


def _literal(value: Any, element: str) -> str:
    if isinstance(value, list):
        return "[" + ", ".join(_literal(item, element) for item in value) + "]"
    if element == "i1":
        return "true" if value else "false"
    if element == "index":
        return str(value)
    bits = int(element[1:])
    if element[0] == "i":
        half = 1 << (bits - 1)
        return str((int(value) + half) % (2 * half) - half)
    with np.errstate(over="ignore"):
        return hex(int(np.array(float(value)).astype(f"f{bits // 8}").view(f"u{bits // 8}")))


def _generic(name: str, operands: Sequence[Reg], props: str) -> str:
    properties = f" <{{{props}}}>" if props else ""
    return f'"{name}"({_names(operands)}){properties} : ({_types(operands)})'


def _names(regs: Sequence[Reg]) -> str:
    return ", ".join(reg.name for reg in regs)


def _types(regs: Sequence[Reg]) -> str:
    return ", ".join(reg.type for reg in regs)


def _assign(results: Sequence[Reg]) -> str:
    return f"{_names(results)} = " if results else ""


def _bind(names: Sequence[Reg], values: Sequence[Reg]) -> str:
    return ", ".join(f"{n.name} = {v.name}" for n, v in zip(names, values, strict=True))

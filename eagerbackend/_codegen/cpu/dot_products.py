"""The instructions that multiply two vectors along a sum, and add that to a vector of sums."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.cpu.pointers import CpuBuilder

_SIGN = 128


def fma(a: Reg, b: Reg, c: Reg) -> Reg:
    return a.code.map("llvm.intr.fmuladd", a, b, c)


class DotProduct(NamedTuple):
    """Each lane of the sums takes so many `terms` at once. `left` and `right` prepare the operands,
    and the latter makes each element too large by `excess`."""

    terms: int
    left: Callable[[Reg], Reg]
    right: Callable[[Reg], Reg]
    add: Callable[[Reg, Reg, Reg], Reg]
    excess: int = 0


def narrow_dot_product(code: CpuBuilder, left: str, right: str) -> DotProduct | None:
    """For operands of these dtypes, unless they are to be widened and multiplied one by one."""
    features = set() if code.is_reference else set(code.target.features)
    bits = 32 * code.lanes_of("i32")
    if left == right == "bf16" and "avx512_bf16" in features:
        return DotProduct(2, _as_bfloat16, _as_bfloat16, _pairs_of_halves)
    if right != "i8":
        return None
    if "avx512_vnni" in features or (bits == 256 and "avx_vnni" in features):
        if left == "u8":
            return DotProduct(4, _unchanged, _unchanged, _quads)
        # The instruction takes one unsigned operand.
        return DotProduct(
            4, _unchanged, lambda b: b ^ _SIGN, lambda a, b, c: _quads(b, a, c), _SIGN
        )
    if "asimddp" in features:  # its operands are both signed, or both unsigned
        if left == "i8":
            return DotProduct(4, _unchanged, _unchanged, functools.partial(_neon_quads, "sdot"))
        unsigned = functools.partial(_neon_quads, "udot")
        return DotProduct(4, _unchanged, lambda b: b ^ _SIGN, unsigned, _SIGN)
    is_x86 = ("avx512bw" if bits == 512 else "avx2") in features
    wide = "i16" if is_x86 else "i32"  # `pmaddubsw` would take the bytes, but it saturates
    return DotProduct(
        2 if is_x86 else 1,
        lambda a: a.to(wide, signed=left == "i8"),
        lambda b: b.to(wide),
        _pairs if is_x86 else lambda a, b, c: a * b + c,
    )


def _unchanged(value: Reg) -> Reg:
    return value


def _as_bfloat16(value: Reg) -> Reg:
    return value.bitcast("bf16")


def _intrinsic(name: str, result: Reg, *operands: Reg) -> Reg:
    names, types = (", ".join(getattr(x, part) for x in operands) for part in ("name", "type"))
    text = f'llvm.call_intrinsic "llvm.{name}"({names}) : ({types}) -> {result.type}'
    return result.code.define(text, result.element, result.lanes)


def _quads(unsigned: Reg, signed: Reg, sums: Reg) -> Reg:
    return _intrinsic(f"x86.avx512.vpdpbusd.{32 * sums.lanes}", sums, sums, unsigned, signed)


def _neon_quads(instruction: str, a: Reg, b: Reg, sums: Reg) -> Reg:
    """Each vector is a pair of registers."""

    def half(n: int) -> Reg:
        own = [x.shuffle(x, range(n * x.lanes // 2, (n + 1) * x.lanes // 2)) for x in (sums, a, b)]
        return _intrinsic(f"aarch64.neon.{instruction}", own[0], *own)

    return half(0).shuffle(half(1), range(sums.lanes))


def _pairs(a: Reg, b: Reg, sums: Reg) -> Reg:
    name = "x86.avx512.pmaddw.d.512" if sums.lanes == 16 else "x86.avx2.pmadd.wd"
    return sums + _intrinsic(name, sums, a, b)


def _pairs_of_halves(a: Reg, b: Reg, sums: Reg) -> Reg:
    return _intrinsic("x86.avx512bf16.dpbf16ps.512", sums, sums, a, b)

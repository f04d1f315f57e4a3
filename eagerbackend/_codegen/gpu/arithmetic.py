"""Operations that a GPU does worse than IEEE asks, or better than the math library."""

from collections.abc import Callable

from eagerbackend._codegen.builder import Reg
from eagerbackend._codegen.gpu.builders import GpuBuilder
from eagerbackend._codegen.gpu.ptx import PtxBuilder
from eagerbackend._codegen.gpu.spirv import SpirvBuilder
from eagerbackend._codegen.mathlib.floats import by_width, is_finite, split_significand

Plain = Callable[[str, list[Reg], str], Reg]

# The instruction, its constraints, and the first architecture that has it.
_INSTRUCTIONS = {
    ("math.sqrt", "f32"): ("sqrt.rn.f32 $0, $1;", "=f,f", 60),  # IREE links an approximation
    ("widen_f16", "f32"): ("cvt.f32.f16 $0, $1;", "=f,h", 60),
    ("round_to_f16", "i16"): ("cvt.rn.f16.f32 $0, $1;", "=h,f", 60),
    ("round_to_bf16", "i16"): ("cvt.rn.bf16.f32 $0, $1;", "=h,f", 80),
}


def apply(code: GpuBuilder, op: str, args: list[Reg], element: str, plain: Plain) -> Reg:
    if op == "widen_f16" and isinstance(code, SpirvBuilder) and code.converts_halves:
        return args[0].bitcast("f16").to("f32")
    if op == "arith.divf" and isinstance(code, SpirvBuilder):
        return _quotient(*code.unify(*args))
    if not isinstance(code, PtxBuilder):
        return _mended(op, plain(op, args, element), args)
    text, constraints, since = _INSTRUCTIONS.get((op, element), ("", "", 0))
    if not text or code.target.compute_capability < since:
        return plain(op, args, element)
    lanes = code.lanes_of(args[0])
    return code.vector([code.assembly(text, constraints, [x], [element])[0] for x in lanes])


def _mended(op: str, result: Reg, args: list[Reg]) -> Reg:
    """For Vulkan."""
    if op == "math.sqrt" and result.element == "f32":  # it is approximate; a Newton step mends that
        correction = (-result).fma(result, args[0]) / (result + result)
        return is_finite(correction).pick(result + correction, result)
    if op != "math.fma":
        return result
    # A driver need not fuse it, and then the product alone could overflow.
    a, b, c = args
    rescaled = (a * 0.25).fma(b, c * 0.25) * 4.0
    only_addend = is_finite(a) & is_finite(b) & ~is_finite(c)
    return is_finite(result).pick(result, only_addend.pick(c, rescaled))


def _quotient(a: Reg, b: Reg) -> Reg:
    """A driver may multiply by a reciprocal. That of a huge `b` would be flushed to zero, and
    41 / 41 is less than 1. Nor need it fuse a multiply-add, so the remainder is taken in exact
    pieces. Those of a tiny `a` would underflow."""
    scale = (abs(b) > 2.0 ** by_width(b, 126, 1022)).pick(b.like(0.25), 1.0)
    a, b = a * scale, b * scale
    quotient = a / b
    rest, pieces = a, split_significand(b)
    for x in split_significand(quotient):
        for y in pieces:
            rest -= x * y
    corrected, is_tiny = quotient + rest / b, abs(a) <= 2.0 ** by_width(a, -100, -960)
    applies = is_finite(corrected) & rest.ne(0.0) & ~is_tiny & quotient.ne(0.0)
    return applies.pick(corrected, quotient)

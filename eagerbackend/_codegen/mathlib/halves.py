"""Conversions between float32 and the bits of float16 and bfloat16, in integer arithmetic."""

from eagerbackend._codegen.builder import Reg

_F16_REBIAS = (127 - 15) << 23


def widen_bf16(bits: Reg) -> Reg:
    return (bits.to("i32", signed=False) << 16).bitcast("f32")


def round_to_bf16(x: Reg) -> Reg:
    raw = x.bitcast("i32")
    rounded = (raw + 0x7FFF + ((raw >> 16) & 1)) >> 16
    return x.ne(x).pick(0x7FC0, rounded).to("i16")


def widen_f16(bits: Reg) -> Reg:
    raw = bits.to("i32", signed=False)
    magnitude = raw & 0x7FFF
    normal = (magnitude << 13) + _F16_REBIAS
    normal = (magnitude >= 0x7C00).pick(normal + _F16_REBIAS, normal)
    subnormal = (magnitude.to("f32") * 2.0**-24).bitcast("i32")
    return ((magnitude < 0x400).pick(subnormal, normal) | ((raw & 0x8000) << 16)).bitcast("f32")


def round_to_f16(x: Reg) -> Reg:
    raw = x.bitcast("i32")
    magnitude = raw & 0x7FFFFFFF
    normal = ((magnitude - _F16_REBIAS + 0xFFF + ((magnitude >> 13) & 1)) >> 13).at_most(0x7C00)
    # Adding 0.5 leaves a spacing of 2**-24, so the hardware does the rounding.
    subnormal = (abs(x) + 0.5).bitcast("i32") - 0x3F000000
    finite = (magnitude < 0x38800000).pick(subnormal, normal)
    return ((magnitude > 0x7F800000).pick(0x7E00, finite) | ((raw >> 16) & 0x8000)).to("i16")

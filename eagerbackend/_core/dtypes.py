"""Element types of kernels, by short name, so that the compiler process needs no torch."""

ITEMSIZE = {
    "bool": 1, "u8": 1, "i8": 1, "i16": 2, "i32": 4, "i64": 8,
    "f16": 2, "bf16": 2, "f32": 4, "f64": 8,
}  # fmt: skip
HALVES = frozenset({"f16", "bf16"})
FLOATS = HALVES | {"f32", "f64"}
INTEGERS = frozenset({"u8", "i8", "i16", "i32", "i64"})
REALS = FLOATS | INTEGERS
ALL = REALS | {"bool"}

TORCH_NAMES = {
    "bool": "bool", "u8": "uint8", "i8": "int8", "i16": "int16", "i32": "int32", "i64": "int64",
    "f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64",
}  # fmt: skip

_LARGEST_FLOAT = {
    "f16": 65504.0,
    "bf16": (2 - 2.0**-7) * 2.0**127,
    "f32": (2 - 2.0**-23) * 2.0**127,
    "f64": (2 - 2.0**-52) * 2.0**1023,
}


def widened(dtype: str) -> str:
    """The type that arithmetic on `dtype` is done in."""
    return "f32" if dtype in HALVES else dtype


def bits_of(dtype: str) -> str:
    """The signed integer type of the same width."""
    return f"i{8 * ITEMSIZE[dtype]}"


def finite_range(dtype: str) -> tuple[float, float]:
    if dtype in FLOATS:
        return -_LARGEST_FLOAT[dtype], _LARGEST_FLOAT[dtype]
    if dtype in ("bool", "u8"):
        return 0, (1 if dtype == "bool" else 255)
    half = 1 << (8 * ITEMSIZE[dtype] - 1)
    return -half, half - 1

"""Writes a kernel's arithmetic as one function in torch dialect."""

from typing import NamedTuple

from eagerbackend._core.dtypes import HALVES
from eagerbackend._core.kernel import Kernel, Node

# The aten ops whose torch-mlir lowering is sound. Everything else is built from them.
_ATEN = {
    "add": "add.Tensor", "sub": "sub.Tensor", "mul": "mul.Tensor", "div": "div.Tensor",
    "quotient": "div.Tensor_mode", "pow": "pow.Tensor_Tensor", "where": "where.self",
    "eq": "eq.Tensor", "ne": "ne.Tensor", "lt": "lt.Tensor", "le": "le.Tensor",
    "and": "bitwise_and.Tensor", "or": "bitwise_or.Tensor", "xor": "bitwise_xor.Tensor",
    "not": "bitwise_not", "shl": "bitwise_left_shift.Tensor", "shr": "bitwise_right_shift.Tensor",
    "cast": "to.dtype",
}  # fmt: skip
_SAME_NAME = """neg abs floor ceil round sqrt exp expm1 log log1p log2 log10 sin cos tan atan
    tanh erf"""
_ATEN |= {name: name for name in _SAME_NAME.split()}

# Half types travel as their bits: compilers fold away a rounding that they can see.
_ELEMENT = {
    "bool": "i1", "u8": "ui8", "i8": "si8", "i16": "si16", "i32": "si32", "i64": "si64",
    "f16": "si16", "bf16": "si16", "f32": "f32", "f64": "f64",
}  # fmt: skip
_SCALAR_TYPE = {"u8": 0, "i8": 1, "i16": 2, "i32": 3, "i64": 4, "f32": 6, "f64": 7, "bool": 11}

_CONSTANTS = [
    "%one = torch.constant.int 1",
    "%false = torch.constant.bool false",
    "%none = torch.constant.none",
    '%trunc = torch.constant.str "trunc"',
    *(f"%{name} = torch.constant.int {code}" for name, code in _SCALAR_TYPE.items()),
]


class TorchFunction(NamedTuple):
    """`inputs` and `outputs` name the kernel's nodes that are its arguments and results."""

    text: str
    inputs: list[int]
    outputs: list[int]


def is_aten(kernel: Kernel, node: Node) -> bool:
    """False for memory, reductions and what torch-mlir lacks; the loop stage supplies those."""
    if node.op == "cast":
        return not {node.dtype, kernel.nodes[node.args[0]].dtype} & HALVES
    return node.op in _ATEN


def emit(kernel: Kernel) -> TorchFunction:
    nodes = kernel.nodes
    inside = {i for i, node in enumerate(nodes) if is_aten(kernel, node)}
    inputs = sorted({arg for i in inside for arg in nodes[i].args} - inside)
    used_outside = {arg for i, node in enumerate(nodes) if i not in inside for arg in node.args}
    used_outside |= {n for s in kernel.stores for n in (s.value, s.shift) if n is not None}
    outputs = sorted(used_outside & inside)

    types = [f"!torch.vtensor<[?],{_ELEMENT[node.dtype]}>" for node in nodes]
    arguments = ", ".join(f"%v{i}: {types[i]}" for i in inputs)
    results = ", ".join(types[i] for i in outputs)
    returned = ", ".join(f"%v{i}" for i in outputs) + (f" : {results}" if outputs else "")
    body = [*_CONSTANTS, *(_call(i, nodes[i], types) for i in sorted(inside)), f"return {returned}"]
    header = (
        f"func.func @body({arguments}) -> ({results}) "
        "attributes {torch.assume_strict_symbolic_shapes} {"
    )
    return TorchFunction("\n  ".join([header, *body]) + "\n}\n", inputs, outputs)


def _call(position: int, node: Node, types: list[str]) -> str:
    operands = [(f"%v{arg}", types[arg]) for arg in node.args]
    if node.op in ("add", "sub"):
        operands.append(("%one", "!torch.int"))
    elif node.op == "quotient":
        operands.append(("%trunc", "!torch.str"))
    elif node.op == "cast":
        false = ("%false", "!torch.bool")
        operands += [(f"%{node.dtype}", "!torch.int"), false, false, ("%none", "!torch.none")]
    names, kinds = (", ".join(column) for column in zip(*operands, strict=True))
    return f"%v{position} = torch.aten.{_ATEN[node.op]} {names} : {kinds} -> {types[position]}"

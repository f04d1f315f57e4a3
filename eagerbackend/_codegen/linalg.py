"""Lowers a kernel's torch dialect to linalg with torch-mlir, and reads back the scalar payloads."""

import functools
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import torch as torch_ops
from torch_mlir.passmanager import PassManager

from eagerbackend._codegen import torch_dialect
from eagerbackend._codegen.builder import mlir_type
from eagerbackend._core.kernel import Kernel, Node

_TO_LINALG = "builtin.module(torch-backend-to-linalg-on-tensors-backend-pipeline)"


@functools.cache
def _passes(pipeline: str) -> tuple[Any, Any]:
    """With their context. Making the two takes longer than a kernel's lowering."""
    context = ir.Context()
    context.enable_multithreading(False)
    torch_ops.register_dialect(context)
    return PassManager.parse(pipeline, context), context


def run_passes(text: str, pipeline: str) -> Any:
    passes, context = _passes(pipeline)
    module = ir.Module.parse(text, context)
    passes.run(module.operation)
    return module


def to_linalg(function: torch_dialect.TorchFunction) -> Any:
    return run_passes(function.text, _TO_LINALG)


def scalarize(kernel: Kernel) -> Kernel:
    """The same kernel with each aten node replaced by the arith and math ops of its linalg payload.

    Node types become MLIR types. The loop stage then places these ops in a single loop nest, which
    IREE's own tiling does not do for several results, strided writes or chained reductions.
    """
    reader = _PayloadReader(kernel)
    stores = tuple(
        store._replace(
            value=reader.node(store.value),
            shift=None if store.shift is None else reader.node(store.shift),
        )
        for store in kernel.stores
    )
    return kernel._replace(nodes=tuple(reader.nodes), stores=stores)


class _PayloadReader:
    def __init__(self, kernel: Kernel) -> None:
        function = torch_dialect.emit(kernel)
        self._kernel = kernel
        self._module = to_linalg(function)
        block = self._module.body.operations[0].regions[0].blocks[0]
        returned = block.operations[len(block.operations) - 1].operands
        self._arguments = dict(zip(block.arguments, function.inputs, strict=True))
        self._results = dict(zip(function.outputs, returned, strict=True))
        self._done: dict[Any, int] = {}
        self.nodes: dict[Node, int] = {}

    def node(self, position: int) -> int:
        if position in self._results:
            return self._value(self._results[position])
        if position not in self._done:
            node = self._kernel.nodes[position]
            args = tuple(map(self.node, node.args))
            self._done[position] = self._add(self._outside_torch(node)._replace(args=args))
        return self._done[position]

    def _outside_torch(self, node: Node) -> Node:
        op = node.op
        if op == "cast":
            source = self._kernel.nodes[node.args[0]].dtype
            op = f"widen_{source}" if node.dtype == "f32" else f"round_to_{node.dtype}"
        return Node(op, mlir_type(node.dtype), attr=node.attr)

    def _add(self, node: Node) -> int:
        return self.nodes.setdefault(node, len(self.nodes))

    def _value(self, value: Any) -> int:
        if value in self._arguments:
            return self.node(self._arguments[value])
        if value not in self._done:
            self._done[value] = self._defining_op(value)
        return self._done[value]

    def _defining_op(self, value: Any) -> int:
        op = value.owner.operation
        if op.name == "linalg.generic":
            payload = op.regions[0].blocks[0]
            inputs = len(op.operands) - len(op.results)
            for i in range(inputs):
                self._done[payload.arguments[i]] = self._value(op.operands[i])
            yielded = payload.operations[len(payload.operations) - 1].operands
            return self._value(yielded[ir.OpResult(value).result_number])
        if op.name == "arith.constant":
            return self._add(Node("const", str(value.type), (), repr(op.attributes["value"].value)))
        if not op.name.startswith(("arith.", "math.")):
            raise NotImplementedError(f"torch-mlir produced {op.name}")
        predicate = op.attributes["predicate"].value if "predicate" in op.attributes else None
        args = tuple(map(self._value, op.operands))
        return self._add(Node(op.name, str(value.type), args, predicate))

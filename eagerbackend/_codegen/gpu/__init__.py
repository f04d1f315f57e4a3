"""The bodies of GPU kernels."""

from collections.abc import Callable
from typing import NamedTuple

from eagerbackend._codegen.gpu import matrix_attention, matrix_products, scalar_attention
from eagerbackend._codegen.gpu.builders import GpuBuilder
from eagerbackend._codegen.gpu.loops import ExchangingNest, GpuLoopNest
from eagerbackend._codegen.gpu.products import ScalarProductNest
from eagerbackend._codegen.gpu.ptx import PtxBuilder
from eagerbackend._codegen.gpu.rows import FewRowsNest, RowNest
from eagerbackend._codegen.gpu.spirv import PooledSpirvBuilder, SpirvBuilder
from eagerbackend._core.kernel import EXACT_HALVES, Kernel, optional_types
from eagerbackend._core.target import Target

_Nest = Callable[[Kernel, GpuBuilder], GpuLoopNest]
_PORTABLE: dict[str, _Nest] = {
    "product": ScalarProductNest,
    "attention": scalar_attention.AttentionForward,
    "attention_backward": scalar_attention.AttentionBackward,
}
_ON_MATRIX_UNITS: dict[str, _Nest] = {
    "product": matrix_products.nest_for,
    "attention": matrix_attention.MatrixAttentionForward,
    "attention_backward": matrix_attention.MatrixAttentionBackward,
}


class Needs(NamedTuple):
    """Of a workgroup."""

    threads: int
    nbytes: int
    at_once: int


def _builder_for(kernel: Kernel, target: Target) -> GpuBuilder:
    """Beside float64, a device need not let float16 have rules of its own."""
    if target.backend == "cuda":
        return PtxBuilder(target)
    has_doubles = "f64" in optional_types(kernel.nodes, kernel.buffers)
    has_doubles |= any(node.op == "math.powf" for node in kernel.nodes)
    builder = PooledSpirvBuilder if kernel.matrix_form else SpirvBuilder
    return builder(target, converts_halves=EXACT_HALVES in target.features and not has_doubles)


def _nest_for(kernel: Kernel) -> _Nest:
    if kernel.contraction:
        return (_ON_MATRIX_UNITS if kernel.matrix_form else _PORTABLE)[kernel.contraction.op]
    if kernel.shares_rows:
        return FewRowsNest if kernel.few_rows else RowNest
    return ExchangingNest if kernel.first("exchange") else GpuLoopNest


def body_of(kernel: Kernel, target: Target) -> tuple[str, Needs, str]:
    """With what it needs of a workgroup, and the declarations that it needs in its module."""
    code = _builder_for(kernel, target)
    nest = _nest_for(kernel)(kernel, code)
    text = nest.write()
    assert code.workgroup_bytes <= target.workgroup_bytes
    needs = Needs(nest.threads, code.workgroup_bytes, nest.workgroups_at_once)
    return text, needs, code.declarations()

"""The bodies of GPU kernels."""

from collections.abc import Callable
from typing import NamedTuple

from eagerbackend._codegen.gpu import matrix_attention, matrix_products, scalar_attention
from eagerbackend._codegen.gpu.builders import PtxBuilder, SpirvBuilder
from eagerbackend._codegen.gpu.loops import GpuLoopNest
from eagerbackend._codegen.gpu.products import ScalarProductNest
from eagerbackend._codegen.gpu.rows import RowNest
from eagerbackend._core.kernel import Kernel
from eagerbackend._core.target import Target

_CONTRACTIONS: dict[tuple[str, str], Callable[..., GpuLoopNest]] = {
    ("product", ""): ScalarProductNest,
    ("product", "staged"): matrix_products.StagedMatrixProduct,
    ("product", "copied"): matrix_products.CopiedMatrixProduct,
    ("attention", ""): scalar_attention.AttentionForward,
    ("attention", "copied"): matrix_attention.MatrixAttentionForward,
    ("attention_backward", ""): scalar_attention.AttentionBackward,
    ("attention_backward", "copied"): matrix_attention.MatrixAttentionBackward,
}


class Needs(NamedTuple):
    """Of a workgroup."""

    threads: int
    nbytes: int
    at_once: int


def body_of(kernel: Kernel, target: Target) -> tuple[str, Needs]:
    code = PtxBuilder(target.compute_capability) if target.backend == "cuda" else SpirvBuilder()
    special, plain = kernel.contraction, RowNest if kernel.shares_rows else GpuLoopNest
    nest = (_CONTRACTIONS[special.op, kernel.matrix_form] if special else plain)(kernel, code)
    text = nest.write()
    assert code.workgroup_bytes <= target.workgroup_bytes
    return text, Needs(nest.threads, code.workgroup_bytes, nest.workgroups_at_once)

"""The bodies of GPU kernels."""

from eagerbackend._codegen.gpu.attention import AttentionBackward, AttentionForward
from eagerbackend._codegen.gpu.loops import GpuLoopNest
from eagerbackend._codegen.gpu.products import ProductNest
from eagerbackend._codegen.gpu.rows import RowNest
from eagerbackend._core.kernel import Kernel, Target

_NESTS = {
    "product": ProductNest,
    "attention": AttentionForward,
    "attention_backward": AttentionBackward,
}


def body_of(kernel: Kernel, target: Target) -> str:
    special, plain = kernel.contraction, RowNest if kernel.has_teams else GpuLoopNest
    return (_NESTS[special.op] if special else plain)(kernel, target).write()

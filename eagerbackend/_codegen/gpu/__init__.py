"""The bodies of GPU kernels."""

from eagerbackend._codegen.gpu.attention import AttentionBackward, AttentionForward
from eagerbackend._codegen.gpu.loops import GpuLoopNest
from eagerbackend._codegen.gpu.products import ProductNest
from eagerbackend._core.kernel import Kernel, Target

_NESTS = {
    "product": ProductNest,
    "attention": AttentionForward,
    "attention_backward": AttentionBackward,
}


def body_of(kernel: Kernel, target: Target) -> str:
    special = kernel.contraction
    return (_NESTS[special.op] if special else GpuLoopNest)(kernel, target).write()

"""The bodies of CPU kernels."""

from collections.abc import Callable

from eagerbackend._codegen.cpu.attention import AttentionBackward, AttentionForward
from eagerbackend._codegen.cpu.convolutions import ConvolutionNest, WeightGradientNest
from eagerbackend._codegen.cpu.loops import CpuLoopNest
from eagerbackend._codegen.cpu.pointers import CpuBuilder
from eagerbackend._codegen.cpu.products import ProductNest
from eagerbackend._codegen.cpu.recurrence import recurrence_nest
from eagerbackend._codegen.cpu.scans import ScanNest
from eagerbackend._codegen.cpu.windows import WindowNest
from eagerbackend._codegen.cpu.winograd import WinogradNest
from eagerbackend._core.kernel import Kernel

_NESTS: dict[str, Callable[[Kernel, CpuBuilder], CpuLoopNest]] = {
    "product": ProductNest,
    "attention": AttentionForward,
    "attention_backward": AttentionBackward,
    "recurrence": recurrence_nest,
}
_BY_FORM = {
    "rows": WindowNest,
    "direct": ConvolutionNest,
    "winograd": WinogradNest,
    "weight": WeightGradientNest,
}


def body_of(kernel: Kernel, code: CpuBuilder) -> str:
    """The functions that it calls are left in `code`."""
    special = kernel.contraction
    if special is None:
        has_scans = any(node.op == "scan" for node in kernel.nodes)
        return (ScanNest if has_scans else CpuLoopNest)(kernel, code).write()
    return _BY_FORM.get(special.attr.form, _NESTS[special.op])(kernel, code).write()

"""Wraps a kernel's loops in a module that IREE compiles, or lowers them for MLIR's own engine."""

from collections.abc import Sequence
from typing import NamedTuple

from eagerbackend._codegen import cpu, gpu, linalg
from eagerbackend._codegen.cpu.pointers import CpuBuilder
from eagerbackend._core.kernel import CUDA_MOST_WORDS, Kernel
from eagerbackend._core.target import Target

_TO_LLVM = (
    "builtin.module(convert-math-to-libm,convert-scf-to-cf,convert-vector-to-llvm,"
    "convert-to-llvm,reconcile-unrealized-casts)"
)

# The schedule's words 4 and 5 are the number of groups and a counter of those taken. IREE's entry
# point only puts the address of `member` in the counter, so that any threads can call that.
_CPU_ENTRY = """
%block = hal.interface.binding.subspan layout(#layout) binding(0) : memref<8xi8>
%start = memref.extract_aligned_pointer_as_index %block : memref<8xi8> -> index
%address = arith.index_cast %start : index to i64
%params = llvm.inttoptr %address : i64 to !llvm.ptr
"""
_TELL_ADDRESS = """
%counter = llvm.getelementptr %params[5] : (!llvm.ptr) -> !llvm.ptr, i64
%function = func.constant @member{n} : (!llvm.ptr, !llvm.ptr) -> ()
%member = builtin.unrealized_conversion_cast %function : (!llvm.ptr, !llvm.ptr) -> () to !llvm.ptr
llvm.store %member, %counter : !llvm.ptr, !llvm.ptr
"""

_CPU_HELPERS = """
func.func private @group{n}(%params: !llvm.ptr, %group: i64, %tiles: !llvm.ptr)
    attributes {{no_inline}} {{
  {body}
  return
}}
func.func private @member{n}(%params: !llvm.ptr, %tiles: !llvm.ptr) {{
  %one = arith.constant 1 : i64
  %count_word = llvm.getelementptr %params[4] : (!llvm.ptr) -> !llvm.ptr, i64
  %count = llvm.load %count_word : !llvm.ptr -> i64
  %counter = llvm.getelementptr %params[5] : (!llvm.ptr) -> !llvm.ptr, i64
  scf.while : () -> i64 {{
    %next = llvm.atomicrmw add %counter, %one monotonic : !llvm.ptr, i64
    %more = arith.cmpi slt, %next, %count : i64
    scf.condition(%more) %next : i64
  }} do {{
  ^bb0(%group: i64):
    func.call @group{n}(%params, %group, %tiles) : (!llvm.ptr, i64, !llvm.ptr) -> ()
    scf.yield
  }}
  return
}}
"""

# A library may have set a thread to flush subnormal numbers. No result must depend on its thread.
_X86_SUBNORMALS_ON = """
%count = arith.constant 1 : i32
%saved = llvm.alloca %count x i32 : (i32) -> !llvm.ptr
%control = llvm.alloca %count x i32 : (i32) -> !llvm.ptr
%ieee = arith.constant 0x1F80 : i32
llvm.store %ieee, %control : i32, !llvm.ptr
llvm.call_intrinsic "llvm.x86.sse.stmxcsr"(%saved) : (!llvm.ptr) -> ()
llvm.call_intrinsic "llvm.x86.sse.ldmxcsr"(%control) : (!llvm.ptr) -> ()
"""
_X86_RESTORE = '\nllvm.call_intrinsic "llvm.x86.sse.ldmxcsr"(%saved) : (!llvm.ptr) -> ()'
# Writing ARM's register empties the pipeline, and it seldom needs to change.
_ARM_CONTROL = """
scf.if %differs {{
  llvm.call_intrinsic "llvm.aarch64.set.fpcr"({}) : (i64) -> ()
}}
"""
_ARM_SUBNORMALS_ON = """
%ieee = arith.constant 0 : i64
%saved = llvm.call_intrinsic "llvm.aarch64.get.fpcr"() : () -> i64
%differs = arith.cmpi ne, %saved, %ieee : i64
""" + _ARM_CONTROL.format("%ieee")

_HEADER = """
#target = {target}
util.global private @device = #hal.device.target<"{driver}", [#target]> : !hal.device
"""

_EXECUTABLE = """
hal.executable private @executable{first} {{
  hal.executable.variant public @variant target(#target) {{
    {exports}
    builtin.module {{
      {functions}
    }}
  }}
}}
"""

# Without a count that it cannot fold, IREE takes every workgroup id to be zero.
_EXPORT = """
hal.executable.export public @kernel{n} ordinal({ordinal}) layout(#layout)
    count(%device: !hal.device, %x: index, %y: index, %z: index) -> (index, index, index) {{
  hal.return %x, %y, %z : index, index, index
}}
"""

_AS_WRITTEN = """translation_info = #iree_codegen.translation_info<
    pipeline = #iree_codegen.no_pipeline workgroup_size = [{threads}, 1, 1]>"""

_FUNCTION = """
func.func @kernel{n}() attributes {{{attributes}}} {{
  {body}
  return
}}
"""

_LOOKUP = """
  %device = util.global.load @device : !hal.device
  %code = hal.executable.lookup device(%device : !hal.device) executable(@executable{first})
      : !hal.executable
  %entry = hal.executable.lookup.function target(%code : !hal.executable)
      function(@executable{first}::@variant::@kernel{n}) : i64
"""

# It runs once, to learn the kernel's address.
_CPU_LAUNCHER = """
util.func public @launch{n}(%x: index, %y: index, %b0: !hal.buffer) attributes {{iree.abi.stub}} {{
  %anywhere = arith.constant -1 : i64
  %forever = arith.constant -1 : i32
  %now = util.null : !hal.fence
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %length = hal.buffer.length<%b0 : !hal.buffer> : index
  {lookup}
  %commands = hal.command_buffer.create device(%device : !hal.device)
      mode("OneShot|AllowInlineExecution") categories("Transfer|Dispatch") affinity(%anywhere)
      : !hal.command_buffer
  hal.command_buffer.dispatch<%commands : !hal.command_buffer>
      target(%code : !hal.executable)[%entry] workgroups([%x, %y, %one])
      bindings([(%b0 : !hal.buffer)[%zero, %length]]) flags("None")
  hal.command_buffer.finalize<%commands : !hal.command_buffer>
  %done = hal.fence.create device(%device : !hal.device) flags("None") : !hal.fence
  hal.device.queue.execute<%device : !hal.device> affinity(%anywhere) wait(%now) signal(%done)
      commands(%commands) flags("None")
  %status = hal.fence.await until([%done]) timeout_millis(%forever) flags("None") : i32
  util.status.check_ok %status, "a kernel failed"
  util.return
}}
"""

# Nobody calls it. The executable would be dropped without it.
_GPU_LAUNCHER = """
util.func public @launch{n}() -> i64 {{
  {lookup}
  util.return %entry : i64
}}
"""


class _Pieces(NamedTuple):
    layout: str
    function: str
    launcher: str
    needs: gpu.Needs | None = None
    declarations: str = ""


def for_iree(kernels: Sequence[Kernel], target: Target, iree: str) -> tuple[str, list[gpu.Needs]]:
    """A module in which ``kernel<n>`` is the nth kernel, and what each needs of a GPU. On a CPU,
    ``launch<n>`` enters it. `iree` is IREE's own description of the target."""
    shared: dict[str, str] = {}
    pieces = [
        _gpu_pieces(n, kernel, target) if target.is_gpu else _cpu_pieces(n, kernel, target, shared)
        for n, kernel in enumerate(map(linalg.scalarize, kernels))
    ]
    common = "".join(shared.values())
    text = _HEADER.format(target=iree, driver=target.backend if target.is_gpu else "local")
    # Each Vulkan shader would hold all kernels of its executable, and all their workgroup memory.
    each = 1 if target.backend == "vulkan" else len(kernels)
    for first in range(0, len(pieces), each):
        text += _executable(pieces[first : first + each], first, common)
    return text, [piece.needs for piece in pieces if piece.needs]


def _executable(pieces: Sequence[_Pieces], first: int, common: str) -> str:
    exports, functions, launchers = "", common + "".join({p.declarations for p in pieces}), ""
    for n, piece in enumerate(pieces, first):
        layout = f"#hal.pipeline.layout<{piece.layout}>"
        exports += _EXPORT.format(n=n, ordinal=n - first).replace("#layout", layout)
        functions += piece.function.replace("#layout", layout)
        launchers += piece.launcher.format(n=n, lookup=_LOOKUP.format(n=n, first=first))
    return _EXECUTABLE.format(first=first, exports=exports, functions=functions) + launchers


def _bindings(count: int) -> str:
    return f"bindings = [{', '.join(['#hal.pipeline.binding<storage_buffer>'] * count)}]"


def _cpu_pieces(n: int, kernel: Kernel, target: Target, shared: dict[str, str]) -> _Pieces:
    """Its one binding is the parameter block, which has the addresses of the buffers."""
    body = cpu.body_of(kernel, CpuBuilder(target, shared))
    if target.is_arm:
        body = _ARM_SUBNORMALS_ON + body + _ARM_CONTROL.format("%saved")
    else:
        body = _X86_SUBNORMALS_ON + body + _X86_RESTORE
    entry = _FUNCTION.format(n=n, attributes="", body=_CPU_ENTRY + _TELL_ADDRESS.format(n=n))
    return _Pieces(_bindings(1), entry + _CPU_HELPERS.format(n=n, body=body), _CPU_LAUNCHER)


def _gpu_pieces(n: int, kernel: Kernel, target: Target) -> _Pieces:
    body, needs, declarations = gpu.body_of(kernel, target)
    attributes = _AS_WRITTEN.format(threads=needs.threads)
    if target.backend == "cuda":
        if kernel.words > CUDA_MOST_WORDS:
            raise ValueError("the kernel has more parameters than CUDA allows")
        if kernel.contraction or kernel.shares_rows:  # or ptxas spills, to gain occupancy
            attributes += f", nvvm.minctasm = {needs.at_once} : i32"
        layout = f"constants = {2 * kernel.words}, {_bindings(0)}"
    else:
        layout = _bindings(1 + len(kernel.buffers))
    function = _FUNCTION.format(n=n, attributes=attributes, body=body)
    return _Pieces(layout, function, _GPU_LAUNCHER, needs, declarations)


def for_execution_engine(kernel: Kernel, target: Target) -> str:
    """LLVM dialect for ``kernel(params)``, which tells an address as IREE's entry point does."""
    code = CpuBuilder(target, {})
    body = cpu.body_of(linalg.scalarize(kernel), code)
    text = _CPU_HELPERS.format(n=0, body=body)
    text += f"func.func @kernel(%params: !llvm.ptr) {{{_TELL_ADDRESS.format(n=0)}return\n}}"
    text = "".join(code.functions.values()) + text
    # Microsoft's C library has no `fabsf` to call.
    return str(linalg.run_passes(text.replace('"math.absf"', '"llvm.intr.fabs"'), _TO_LLVM))

"""Wraps a kernel's loops in a module that IREE compiles, or lowers them for MLIR's own engine."""

from collections.abc import Sequence
from typing import NamedTuple

from eagerbackend._codegen import cpu, gpu, linalg
from eagerbackend._codegen.cpu.pointers import CpuBuilder, Function
from eagerbackend._codegen.gpu.builders import PtxBuilder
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
    attributes {{{not_inlined}}} {{
  {body}
  return
}}
func.func private @member{n}(%params: !llvm.ptr, %tiles: !llvm.ptr) attributes {{{as_written}}} {{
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

# IREE flushes subnormal numbers around each dispatch, with no switch. Torch does not.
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

_MODULE = """
#target = {target}
util.global private @device = #hal.device.target<"{driver}", [#target]> : !hal.device
{executables}
{launchers}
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
func.func @kernel{n}() attributes {{{as_written}}} {{
  {body}
  return
}}
"""

_DISPATCH = """
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %code = hal.executable.lookup device(%device : !hal.device) executable(@executable{first})
      : !hal.executable
  %entry = hal.executable.lookup.function target(%code : !hal.executable)
      function(@executable{first}::@variant::@kernel{n}) : i64
  {lengths}
  hal.command_buffer.dispatch<%commands : !hal.command_buffer>
      target(%code : !hal.executable)[%entry] workgroups([%x, %y, %one])
      bindings([{bindings}]) flags("None")
"""

_BARRIER = """
  hal.command_buffer.execution_barrier<%commands : !hal.command_buffer>
      source("Dispatch|Transfer|CommandRetire") target("CommandIssue|Dispatch|Transfer{more}")
      flags("None")
"""

# It runs once, to learn the kernel's address.
_CPU_LAUNCHER = """
util.func public @launch{n}(%x: index, %y: index, %b0: !hal.buffer) attributes {{iree.abi.stub}} {{
  %anywhere = arith.constant -1 : i64
  %forever = arith.constant -1 : i32
  %now = util.null : !hal.fence
  %device = util.global.load @device : !hal.device
  %commands = hal.command_buffer.create device(%device : !hal.device)
      mode("OneShot|AllowInlineExecution") categories("Transfer|Dispatch") affinity(%anywhere)
      : !hal.command_buffer
  {dispatch}
  hal.command_buffer.finalize<%commands : !hal.command_buffer>
  %done = hal.fence.create device(%device : !hal.device) flags("None") : !hal.fence
  hal.device.queue.execute<%device : !hal.device> affinity(%anywhere) wait(%now) signal(%done)
      commands(%commands) flags("None")
  %status = hal.fence.await until([%done]) timeout_millis(%forever) flags("None") : i32
  util.status.check_ok %status, "a kernel failed"
  util.return
}}
"""

# It adds to a command buffer. The parameter block is a stretch of the first buffer.
_VULKAN_LAUNCHER = """
util.func public @launch{n}(%x: index, %y: index, %start: index, %size: index,
    %commands: !hal.command_buffer, {buffers}) attributes {{iree.abi.stub}} {{
  %device = util.global.load @device : !hal.device
  {dispatch}
  util.return
}}
"""

# Nobody calls it. The executable would be dropped without it.
_CUDA_LAUNCHER = """
util.func public @launch{n}() -> i64 {{
  %device = util.global.load @device : !hal.device
  %code = hal.executable.lookup device(%device : !hal.device) executable(@executable{first})
      : !hal.executable
  %entry = hal.executable.lookup.function target(%code : !hal.executable)
      function(@executable{first}::@variant::@kernel{n}) : i64
  util.return %entry : i64
}}
"""

_VULKAN_BARRIER = """
util.func public @barrier(%commands: !hal.command_buffer) attributes {{iree.abi.stub}} {{
  {barrier}
  util.return
}}
"""


class Module(NamedTuple):
    text: str
    needs: list[gpu.Needs]  # of each kernel, on a GPU


class _Pieces(NamedTuple):
    layout: str
    function: str
    launcher: str
    needs: gpu.Needs | None = None


def for_iree(kernels: Sequence[Kernel], target: Target, attribute: str) -> Module:
    """A module in which ``launch<n>`` runs the nth kernel on a grid of workgroups.

    `attribute` is IREE's own description of the target.
    """
    # Each Vulkan shader would hold all kernels of its executable, and all their workgroup memory.
    each = 1 if target.backend == "vulkan" else len(kernels)
    shared: dict[str, Function] = {}
    pieces = [
        _gpu_pieces(n, n - n % each, kernel, target)
        if target.is_gpu
        else _cpu_pieces(n, kernel, target, shared)
        for n, kernel in enumerate(map(linalg.scalarize, kernels))
    ]
    common = _text_of(shared, f"no_inline, {_AS_WRITTEN.format(threads=1)}")
    common += PtxBuilder.DECLARATIONS * (target.backend == "cuda")
    executables = [
        _executable(pieces[n : n + each], n, common) for n in range(0, len(pieces), each)
    ]
    launchers = [piece.launcher for piece in pieces]
    if target.backend == "vulkan":
        launchers.append(_VULKAN_BARRIER.format(barrier=_BARRIER.format(more="|Host")))
    text = _MODULE.format(
        target=attribute,
        driver=target.backend if target.is_gpu else "local",
        executables="\n".join(executables),
        launchers="\n".join(launchers),
    )
    return Module(text, [piece.needs for piece in pieces if piece.needs])


def _executable(pieces: Sequence[_Pieces], first: int, common: str) -> str:
    exports, functions = "", common
    for ordinal, piece in enumerate(pieces):
        layout = f"#hal.pipeline.layout<{piece.layout}>"
        exports += _EXPORT.format(n=first + ordinal, ordinal=ordinal).replace("#layout", layout)
        functions += piece.function.replace("#layout", layout)
    return _EXECUTABLE.format(first=first, exports=exports, functions=functions)


def _text_of(functions: dict[str, Function], attributes: str = "") -> str:
    template = "func.func private @{}({}) attributes {{{}}} {{\n{}\nreturn\n}}\n"
    return "".join(
        template.format(n, f.signature, attributes, f.body) for n, f in functions.items()
    )


def _bindings(count: int) -> str:
    return f"bindings = [{', '.join(['#hal.pipeline.binding<storage_buffer>'] * count)}]"


def _dispatch(n: int, first: int, spans: list[str]) -> str:
    length = "%n{0} = hal.buffer.length<%b{0} : !hal.buffer> : index"
    dispatch = _DISPATCH.format(
        n=n,
        first=first,
        lengths="\n".join(map(length.format, range(len(spans)))),
        bindings=", ".join(f"(%b{i} : !hal.buffer)[{span}]" for i, span in enumerate(spans)),
    )
    return dispatch + _BARRIER.format(more="")


def _cpu_pieces(n: int, kernel: Kernel, target: Target, shared: dict[str, Function]) -> _Pieces:
    """Its one binding is the parameter block, which has the addresses of the buffers."""
    as_written, body = _AS_WRITTEN.format(threads=1), _cpu_body(kernel, target, shared)
    function = _FUNCTION.format(
        n=n, as_written=as_written, body=_CPU_ENTRY + _TELL_ADDRESS.format(n=n)
    )
    function += _CPU_HELPERS.format(
        n=n, as_written=as_written, not_inlined=f"no_inline, {as_written}", body=body
    )
    launcher = _CPU_LAUNCHER.format(n=n, dispatch=_dispatch(n, 0, ["%zero, %n0"]))
    return _Pieces(_bindings(1), function, launcher)


def _gpu_pieces(n: int, first: int, kernel: Kernel, target: Target) -> _Pieces:
    body, needs = gpu.body_of(kernel, target)
    as_written = _AS_WRITTEN.format(threads=needs.threads)
    if target.backend == "cuda":
        if kernel.words > CUDA_MOST_WORDS:
            raise ValueError("the kernel has more parameters than CUDA allows")
        if kernel.contraction:  # or ptxas spills, for the sake of occupancy
            as_written += f", nvvm.minctasm = {needs.at_once} : i32"
        layout = f"constants = {2 * kernel.words}, {_bindings(0)}"
        launcher = _CUDA_LAUNCHER.format(n=n, first=first)
    else:
        count = 1 + len(kernel.buffers)
        spans = ["%start, %size", *(f"%zero, %n{i}" for i in range(1, count))]
        layout, buffers = _bindings(count), ", ".join(f"%b{i}: !hal.buffer" for i in range(count))
        launcher = _VULKAN_LAUNCHER.format(
            n=n, buffers=buffers, dispatch=_dispatch(n, first, spans)
        )
    function = _FUNCTION.format(n=n, as_written=as_written, body=body)
    return _Pieces(layout, function, launcher, needs)


def _cpu_body(kernel: Kernel, target: Target, shared: dict[str, Function]) -> str:
    body = cpu.body_of(kernel, CpuBuilder(target, shared))
    return _X86_SUBNORMALS_ON + body + _X86_RESTORE if target.arch.startswith("x86") else body


def for_execution_engine(kernel: Kernel, target: Target) -> str:
    """LLVM dialect for ``kernel(params)``, which tells an address as IREE's entry point does."""
    code = CpuBuilder(target, {})
    body = cpu.body_of(linalg.scalarize(kernel), code)
    text = _CPU_HELPERS.format(n=0, as_written="", not_inlined="", body=body)
    text += f"func.func @kernel(%params: !llvm.ptr) {{{_TELL_ADDRESS.format(n=0)}return\n}}"
    return str(linalg.run_passes(_text_of(code.functions) + text, _TO_LLVM))

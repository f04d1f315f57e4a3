"""Wraps a kernel's loops in a module that IREE compiles, or lowers them for MLIR's own engine."""

import re
from collections.abc import Sequence

from eagerbackend._codegen import cpu, gpu, linalg
from eagerbackend._codegen.cpu.pointers import CpuBuilder, Function
from eagerbackend._core.kernel import GPU_WORKGROUP, Kernel, Target

_TO_LLVM = (
    "builtin.module(convert-math-to-libm,convert-scf-to-cf,convert-vector-to-llvm,"
    "convert-to-llvm,reconcile-unrealized-casts)"
)

# The schedule's words 4 and 5 are the number of groups and a counter of those taken. With no
# groups, the kernel puts the address of `member` in the counter, so that any threads can call it.
_CPU_ENTRY = """
%block = hal.interface.binding.subspan layout(#layout) binding(0) : memref<8xi8>
%start = memref.extract_aligned_pointer_as_index %block : memref<8xi8> -> index
%address = arith.index_cast %start : index to i64
%params = llvm.inttoptr %address : i64 to !llvm.ptr
%zero = arith.constant 0 : i64
%count_word = llvm.getelementptr %params[4] : (!llvm.ptr) -> !llvm.ptr, i64
%count = llvm.load %count_word : !llvm.ptr -> i64
%has_work = arith.cmpi ne, %count, %zero : i64
scf.if %has_work {{
  %id = hal.interface.workgroup.id[0] : index
  %group = arith.index_cast %id : index to i64
  func.call @group{n}(%params, %group) : (!llvm.ptr, i64) -> ()
}} else {{
  %counter = llvm.getelementptr %params[5] : (!llvm.ptr) -> !llvm.ptr, i64
  %function = func.constant @member{n} : (!llvm.ptr) -> ()
  %member = builtin.unrealized_conversion_cast %function : (!llvm.ptr) -> () to !llvm.ptr
  llvm.store %member, %counter : !llvm.ptr, !llvm.ptr
}}
"""

_CPU_HELPERS = """
func.func private @group{n}(%params: !llvm.ptr, %group: i64)
    attributes {{no_inline, {as_written}}} {{
  {body}
  return
}}
func.func private @member{n}(%params: !llvm.ptr) attributes {{{as_written}}} {{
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
    func.call @group{n}(%params, %group) : (!llvm.ptr, i64) -> ()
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
_GPU_LAUNCHER = """
util.func public @launch{n}(%x: index, %y: index, %start: index, %size: index,
    %commands: !hal.command_buffer, {buffers}) attributes {{iree.abi.stub}} {{
  %device = util.global.load @device : !hal.device
  {dispatch}
  util.return
}}
"""

_GPU_BARRIER = """
util.func public @barrier(%commands: !hal.command_buffer) attributes {{iree.abi.stub}} {{
  {barrier}
  util.return
}}
"""


def for_iree(kernels: Sequence[Kernel], target: Target, attribute: str) -> str:
    """A module in which ``launch<n>`` runs the nth kernel on a grid of workgroups.

    `attribute` is IREE's own description of the target.
    """
    # Each Vulkan shader would hold all kernels of its executable, and all their workgroup memory.
    each = 1 if target.backend == "vulkan" else len(kernels)
    groups = (
        _executable(kernels[first : first + each], first, target, attribute)
        for first in range(0, len(kernels), each)
    )
    executables, launchers = map("\n".join, zip(*groups, strict=True))
    if target.is_gpu:  # on CUDA, the host sees a copy without a barrier, and IREE has none
        barrier = _BARRIER.format(more="|Host" * (target.backend == "vulkan"))
        launchers += _GPU_BARRIER.format(barrier=barrier)
    driver = target.backend if target.is_gpu else "local"
    return _MODULE.format(
        target=attribute, driver=driver, executables=executables, launchers=launchers
    )


def _executable(
    kernels: Sequence[Kernel], first: int, target: Target, attribute: str
) -> tuple[str, str]:
    """Its text, and that of its launchers."""
    shared: dict[str, Function] = {}
    scalarized = enumerate(map(linalg.scalarize, kernels), first)
    pieces = [_pieces(n, first, kernel, target, attribute, shared) for n, kernel in scalarized]
    exports, functions, launchers = map("\n".join, zip(*pieces, strict=True))
    functions = _text_of(shared, f"no_inline, {_AS_WRITTEN.format(threads=1)}") + functions
    return _EXECUTABLE.format(first=first, exports=exports, functions=functions), launchers


def _text_of(functions: dict[str, Function], attributes: str = "") -> str:
    template = "func.func private @{}({}) attributes {{{}}} {{\n{}\nreturn\n}}\n"
    return "".join(
        template.format(n, f.signature, attributes, f.body) for n, f in functions.items()
    )


def _pieces(
    n: int, first: int, kernel: Kernel, target: Target, attribute: str, shared: dict[str, Function]
) -> list[str]:
    bindings = range(1 + len(kernel.buffers) * target.is_gpu)  # a CPU kernel is given addresses
    kinds = ", ".join("#hal.pipeline.binding<storage_buffer>" for _ in bindings)
    body = gpu.body_of(kernel, target) if target.is_gpu else _CPU_ENTRY.format(n=n)
    as_written = _AS_WRITTEN.format(threads=GPU_WORKGROUP if target.is_gpu else 1)
    if target.backend == "cuda" and kernel.contraction:
        as_written += ", nvvm.minctasm = 4 : i32"  # or ptxas spills, for the sake of occupancy
    function = _FUNCTION.format(n=n, as_written=as_written, body=body)
    if not target.is_gpu:
        function += _CPU_HELPERS.format(
            n=n, as_written=as_written, body=_cpu_body(kernel, attribute, shared)
        )
    spans = ["%start, %size" if target.is_gpu and not i else f"%zero, %n{i}" for i in bindings]
    dispatch = _DISPATCH.format(
        n=n,
        first=first,
        lengths="\n".join(
            f"%n{i} = hal.buffer.length<%b{i} : !hal.buffer> : index" for i in bindings
        ),
        bindings=", ".join(f"(%b{i} : !hal.buffer)[{spans[i]}]" for i in bindings),
    )
    launcher = (_GPU_LAUNCHER if target.is_gpu else _CPU_LAUNCHER).format(
        n=n,
        buffers=", ".join(f"%b{i}: !hal.buffer" for i in bindings),
        dispatch=dispatch + _BARRIER.format(more=""),
    )
    layout = f"#hal.pipeline.layout<bindings = [{kinds}]>"
    export = _EXPORT.format(n=n, ordinal=n - first)
    return [text.replace("#layout", layout) for text in (export, function, launcher)]


def _cpu_body(kernel: Kernel, attribute: str, shared: dict[str, Function]) -> str:
    width = re.search(r"native_vector_size = (\d+)", attribute)
    body = cpu.body_of(kernel, CpuBuilder(int(width[1]) if width else 16, shared))
    if "x86_64" in attribute:
        body = _X86_SUBNORMALS_ON + body + _X86_RESTORE
    return body


def for_execution_engine(kernel: Kernel) -> str:
    """LLVM dialect for ``kernel(params, group)``."""
    code = CpuBuilder(8, {}, is_reference=True)
    body = cpu.body_of(linalg.scalarize(kernel), code)
    text = f"func.func @kernel(%params: !llvm.ptr, %group: i64) {{\n{body}\nreturn\n}}"
    return str(linalg.run_passes(_text_of(code.functions) + text, _TO_LLVM))

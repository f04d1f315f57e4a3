"""What a user can do about each reason."""

from eagerbackend._compiler.workers import CANNOT_RUN
from eagerbackend._frontend.recording.foreign import SHARED_WRITE
from eagerbackend._report.tally import COMPILE, FALLBACK, FLUSH, RECOMPILE, Cause
from eagerbackend._runtime import checks
from eagerbackend._runtime.loading import STILL_COMPILING

_NOTHING = "Nothing to do: it keeps pending work within its limits."
_BY_KIND = {
    FALLBACK: "Do it less often, or with other dtypes, shapes or ops that have kernels.",
    FLUSH: "Do it less often, outside the hot loop.",
    RECOMPILE: "Keep the ops before this line alike on each pass; sizes and numbers may vary.",
    COMPILE: "It is cached now. For a new machine, use `eagerbackend warmup` or a bundle.",
}
# By a part of the reason.
_BY_REASON = {
    FALLBACK: {
        STILL_COMPILING: 'Run again, with the cache warm, or set compile="wait".',
        "random numbers": "Set kernel_random=True, if other numbers than torch's will do.",
        "no rule": "Move it out of the hot loop, or write it with ops that have kernels.",
        "not an aten op": "Write it with torch's own ops, or call it less often.",
        "is sparse": "Use a dense tensor, or index_select and index_add with its indices.",
        "own rounding": "Compute it once, before the loop.",
        CANNOT_RUN: "Remove the cause. If a disk is full, free it or set TMPDIR to another.",
        "the compiler": "Report it, with the output of `eagerbackend info`.",
        "is not installed": "Install the compilers, or record the bundle again.",
        "memory ran short": "Use a smaller batch, or let go of tensors sooner.",
        "overlaps": "Write into a new tensor, or clone the operand first.",
        "lazily negated": "Call resolve_conj() or resolve_neg() on it once.",
    },
    FLUSH: {
        "read": "Keep the values in tensors, and read them once, after the loop.",
        "fallback": "That op runs natively and at once. Compute its operands together, earlier.",
        checks.REASON: "On a GPU, set defer_checks=True, or clamp the indices.",
        "large plain input": "Move that tensor once with eb.to, or make it under the backend.",
        SHARED_WRITE: "Write to a backend tensor that numpy does not share, and copy at the end.",
        "synchronize": "Only timing needs this call.",
        "fuse is off": "Set fuse=True.",
        "verify": "Set verify=False.",
        "gradients": "Nothing to do: a step that fails must do so before the weights change.",
        "new optimizer state": "Nothing to do: it happens once.",
        "memory is short": "Use a smaller batch, or let go of tensors sooner.",
        "budget": _NOTHING,
        "head start": "Nothing to do: it keeps the GPU busy.",
    },
    RECOMPILE: {
        "dtypes": "Give the ops before this line the same dtypes and operands on each pass.",
        "strides": "Give their operands one layout on each pass, as contiguous() does.",
        "results to keep": "Keep the same intermediate tensors on each pass.",
    },
}


def remedy_for(cause: Cause) -> str:
    known = _BY_REASON.get(cause.kind, {}).items()
    return next((text for part, text in known if part in cause.reason), _BY_KIND[cause.kind])

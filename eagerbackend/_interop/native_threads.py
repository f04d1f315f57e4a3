"""Says so, once, when a thread computes on native torch though its starter has set a backend."""

import sys
import threading
import warnings
from typing import Any

from eagerbackend._core import torch_internals
from eagerbackend._core.caller import users_frame
from eagerbackend._core.torch_internals import Op
from eagerbackend._core.wrapping import Function
from eagerbackend._frontend.dispatch import Mode
from eagerbackend._frontend.schema import Args, Kwargs, Schema, tensors_in
from eagerbackend._interop import mode_stack

_WATCHED_CALLS = 256
# Threads that load weights or batches do no more than this.
_MOVING = {"_to_copy", "cat", "clone", "copy", "fill", "stack", "zero"}
_WHOLE = {"conv1d", "conv2d", "conv3d", "einsum", "linear", "matmul"}  # under `inference_mode`
_thread = threading.local()
_is_said = False


class _Watcher(Mode):
    """Leaves the thread after its first calls, since each one costs a visit to Python."""

    def __init__(self) -> None:
        super().__init__(None)
        self._calls = 0

    def __torch_dispatch__(
        self, func: Op, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        self._calls += 1
        if not (_is_said or types or torch_internals.is_tracing()) and _computes(func, args):
            _say()
        try:
            return super().__torch_dispatch__(func, types, args, kwargs)
        finally:
            if (_is_said or self._calls > _WATCHED_CALLS) and sys.getprofile() is None:
                sys.setprofile(self._leave)

    def _leave(self, *event: Any) -> None:
        """A mode is off the stack during its call, and can be removed only once it is back."""
        if mode_stack.current_mode() is self:
            sys.setprofile(None)
            mode_stack.replace_mode(None)


torch_internals.hide_from_dynamo(_Watcher.__torch_dispatch__)


def _computes(op: Op, args: Args) -> bool:
    if not isinstance(op, Op) or op.is_view or not any(t.is_cpu for t in tensors_in(args)):
        return False
    schema = Schema(op)
    has_kernel = schema.rule is not None or schema.is_library_call or schema.base in _WHOLE
    return has_kernel and schema.base not in _MOVING


def _say() -> None:
    global _is_said
    _is_said, frame = True, users_frame()
    place = (frame.f_code.co_filename, frame.f_lineno) if frame else ("<thread>", 0)
    message = (
        f"{threading.current_thread().name} computes on native torch: set_backend reaches only the "
        "thread that calls it. For other threads too, use set_backend(device, process_wide=True)."
    )
    warnings.warn_explicit(message, RuntimeWarning, *place)


def watch_those_started_under(mode: Mode | None) -> None:
    _thread.choice = mode


def new_watcher(thread: threading.Thread) -> Mode | None:
    """For the thread itself to call, as it begins."""
    return _Watcher() if getattr(thread, "_is_watched", False) and not _is_said else None


def noting(start: Function, thread: Any) -> None:
    choice = getattr(_thread, "choice", None)
    thread._is_watched = choice is not None and choice is mode_stack.current_mode()
    start(thread)

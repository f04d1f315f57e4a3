"""Hands out a storage or its address, and puts its memory on loan only for as long as needed."""

import sys
import weakref
from types import FrameType
from typing import Any

from eagerbackend._core import escapes, nn_internals
from eagerbackend._runtime import storage as storages

# These compare addresses or read through them, and keep none once they have returned.
_SAVERS = (
    "accelerate.utils.modeling", "accelerate.utils.other", "huggingface_hub.serialization.",
    "safetensors.", "torch.distributed.checkpoint.", "transformers.modeling_utils",
    "transformers.pytorch_utils",
)  # fmt: skip
_COPIES_STORAGES = "torch.distributed.checkpoint."  # which takes CPU storages alone
_LOANS = "eagerbackend.loans"  # put among a call's variables, so that they end with it


def hand_out_storage(storage: Any) -> Any:
    """For a tensor's `untyped_storage` to call."""
    is_copied = _module_of(sys._getframe(2)).startswith(_COPIES_STORAGES)
    if storage.device.type == "cpu" or is_copied:
        hand_out(storage, "untyped_storage", depth=3)
        return storages.alias_of(storage)
    alive = weakref.ref(storage)  # nothing reads a named storage but through its address
    storage.data_ptr = lambda: hand_out(alive(), "data_ptr")
    return storage


def with_address(storage: Any) -> Any:
    """For code that only compares addresses. A storage points nowhere while it is detached."""
    alive = weakref.ref(storage)
    storage.data_ptr = lambda: storages.fix_address(alive())
    return storage


def hand_out(storage: Any, method: str, depth: int = 2) -> int:
    """For that method of a tensor or storage to call. Returns the address, if asked for it."""
    frame = sys._getframe(depth)
    while _module_of(frame) == "torch._tensor" and frame.f_code.co_name.endswith("storage"):
        frame, method = frame.f_back or frame, frame.f_code.co_name
    is_address = method.endswith("data_ptr")
    if not storages.has_cell(storage):
        pass
    elif _module_of(frame).startswith(nn_internals.INSPECTING_MODULES):
        storages.settle(storage)
    elif not escapes.may_be_used(frame, method):
        if is_address:
            return storages.fix_address(storage)
        with_address(storage)
        return 0
    elif _module_of(frame).startswith(_SAVERS):
        while frame.f_back is not None and _module_of(frame.f_back).startswith(_SAVERS):
            frame = frame.f_back
        storages.fix_address(storage)
        frame.f_locals.setdefault(_LOANS, {})[id(storage)] = storages.lend_storage(storage)
    else:
        storages.share(storage, resizable=not is_address)
    return storages.pointer_of(storage)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))

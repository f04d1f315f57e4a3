"""Makes torch's C++ accept tensors of the named devices' type, through `csrc/device_type`."""

import ctypes

import torch

from eagerbackend._compiler import extension
from eagerbackend._core import nn_internals, options, torch_binaries
from eagerbackend._core.errors import DeviceError
from eagerbackend._core.stats import log

PART = "device_type"
library: ctypes.CDLL | None = None  # without it, stand-ins take its place


def claim(name: str) -> None:
    """Nothing has changed if it raises."""
    global library
    if name == "cuda":
        _check_cuda_is_free()
    elif (owner := nn_internals.spare_device_type_owner()) is not None:
        raise DeviceError(f"torch has one spare device type, and {owner!r} has taken it")
    try:
        library = _load() if options.current.fast_path else None
    except (extension.BuildError, OSError) as error:
        log.info("the device type's C++ is not used: %s", error)
    if name != "cuda":
        nn_internals.name_spare_device_type(name, with_stand_ins=library is None)
    if library is not None:
        library.claim(name == "cuda")
    elif name == "cuda":
        torch_binaries.stand_in_for_cuda()


def _check_cuda_is_free() -> None:
    if torch.cuda.is_available():
        raise DeviceError(
            f"torch already has a working CUDA device ({torch.cuda.get_device_name(0)}), so the "
            "name 'cuda' is taken. Use that device as it is, or the name 'iree'."
        )
    if (other := torch.accelerator.current_accelerator()) is not None and other.type != "cuda":
        raise DeviceError(f"torch allows one accelerator, and already has {other.type!r}")


def _load() -> ctypes.CDLL:
    with extension.building(PART):
        pass
    return ctypes.CDLL(str(extension.binary_path(PART)))


def set_count(count: int) -> None:
    if library is not None:
        library.set_count(count)

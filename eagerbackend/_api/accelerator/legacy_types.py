"""``torch.cuda.FloatTensor`` and its kin, which torch's C++ refuses to make."""

from typing import Any

import torch

from eagerbackend._core.wrapping import Function, patch

_KINDS = "BFloat16 Bool Byte Char Double Float Half Int Long Short".split()


class _TensorType(type):
    is_cuda, is_sparse, layout = True, False, torch.strided
    dtype: torch.dtype
    on_cpu: Any

    def __call__(cls, *args: Any, device: Any = None, **kwargs: Any) -> torch.Tensor:
        if len(args) == 1 and isinstance(args[0], cls):
            return args[0][...]
        made: torch.Tensor = cls.on_cpu(*args, **kwargs)
        return made.cuda(device)

    def __instancecheck__(cls, instance: object) -> bool:
        is_cuda = isinstance(instance, torch.Tensor) and instance.is_cuda
        return is_cuda and instance.dtype is cls.dtype and not instance.is_sparse  # type: ignore[attr-defined]

    def __repr__(cls) -> str:
        return f"<class '{cls.__name__}'>"


def classes() -> dict[str, Any]:
    """`Tensor.type` goes by a class's whole name."""
    made = {}
    for name in (f"{kind}Tensor" for kind in _KINDS):
        on_cpu = getattr(torch, name)
        members = {"dtype": on_cpu.dtype, "on_cpu": on_cpu, "__module__": "torch.cuda"}
        made[name] = _TensorType(f"torch.cuda.{name}", (), members | {"__qualname__": name})
    return made


def install() -> None:
    patch(torch, "set_default_tensor_type", _with_default_device)


def _with_default_device(choose: Function, kind: Any) -> None:
    if isinstance(kind, str) and kind.startswith("torch.cuda."):
        kind = getattr(torch.cuda, kind.removeprefix("torch.cuda."))
    is_cuda = isinstance(kind, _TensorType)
    choose(kind.on_cpu if is_cuda else kind)
    if is_cuda or torch.get_default_device().type == "cuda":
        torch.set_default_device("cuda" if is_cuda else None)

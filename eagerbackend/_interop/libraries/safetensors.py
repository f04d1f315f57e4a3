"""`safe_open` and `load_file` for a type of device that is not on safetensors' list."""

import sys
from typing import Any

import torch

from eagerbackend._core.wrapping import Function, around
from eagerbackend._devices import registry
from eagerbackend._interop.on_import import adapt_when_imported


def install() -> None:
    adapt_when_imported("safetensors", _replace_opener)


def _replace_opener(package: Any) -> None:
    """Also in the modules that have imported it by name."""
    original = package.safe_open
    replacement = around(original, _open)
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("safe_open") is original:
            vars(module)["safe_open"] = replacement


def _open(
    opener: Function, /, filename: Any, framework: str, device: Any = "cpu", **rest: Any
) -> Any:
    name = f"{registry.torch_type}:{device}" if _is_our_index(device) else str(device)
    if name.partition(":")[0] != registry.torch_type or framework not in ("pt", "torch", "pytorch"):
        return opener(filename, framework, device, **rest)
    return _File(opener(filename, framework, "cpu", **rest), torch.device(name))


def _is_our_index(device: Any) -> bool:
    return type(device) is int and not torch.cuda.is_available()


class _Moving:
    """Stands for an object of safetensors that reads to the host."""

    def __init__(self, reader: Any, place: torch.device) -> None:
        self._reader, self._place = reader, place

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reader, name)


class _Slice(_Moving):
    def __getitem__(self, key: Any) -> Any:
        return self._reader[key].to(self._place)


class _File(_Moving):
    def __enter__(self) -> "_File":
        self._reader.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._reader.__exit__(*exception)

    def get_tensor(self, name: str) -> Any:
        return self._reader.get_tensor(name).to(self._place)

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._reader.offset_keys()}

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self._reader.get_slice(name), self._place)

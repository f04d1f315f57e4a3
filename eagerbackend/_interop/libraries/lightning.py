"""Makes the named devices an accelerator of Lightning and Fabric, which "auto" and "gpu" mean."""

import functools
import importlib
from typing import Any

import torch

from eagerbackend._core.errors import DeviceError
from eagerbackend._core.wrapping import Function, patch
from eagerbackend._devices import registry
from eagerbackend._interop import current_device
from eagerbackend._interop.on_import import adapt_when_imported

# Each is published under two names. For each, the module and the class that choose the hardware,
# and the name of the registry.
_TRAINER = (
    "trainer.connectors.accelerator_connector",
    "_AcceleratorConnector",
    "AcceleratorRegistry",
)
_FABRIC = "connector", "_Connector", "ACCELERATOR_REGISTRY"
_PACKAGES = {
    "lightning.pytorch": _TRAINER,
    "pytorch_lightning": _TRAINER,
    "lightning.fabric": _FABRIC,
    "lightning_fabric": _FABRIC,
}


class _Accelerator:
    def setup_device(self, device: torch.device) -> None:
        current_device.exchange(device.index)

    def teardown(self) -> None:
        torch.accelerator.empty_cache()

    def get_device_stats(self, device: torch.device) -> dict[str, Any]:
        return dict(torch.accelerator.memory_stats(device))

    @staticmethod
    def parse_devices(devices: Any) -> list[int]:
        """A count, -1 for all, or a list. Each may be written as a string."""
        if isinstance(devices, str):
            devices = (
                list(map(int, filter(None, devices.split(",")))) if "," in devices else int(devices)
            )
        if isinstance(devices, int):
            devices = range(len(registry.torch_devices) if devices == -1 else devices)
        if len(devices) != 1:
            raise DeviceError(
                f"Lightning can use one {registry.torch_type} device, not {len(devices)}. "
                'For several, register them with name="cuda".'
            )
        registry.resolve(f"{registry.torch_type}:{devices[0]}")
        return list(devices)

    @staticmethod
    def get_parallel_devices(devices: list[int]) -> list[torch.device]:
        return [torch.device(registry.torch_type, index) for index in devices]

    @staticmethod
    def auto_device_count() -> int:
        return 1

    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def name() -> str:
        return registry.torch_type


def install() -> None:
    for package, (module, *names) in _PACKAGES.items():
        adapt_when_imported(f"{package}.{module}", functools.partial(_adapt, package, *names))


def _adapt(package: str, connector_name: str, registry_name: str, module: Any) -> None:
    base = importlib.import_module(f"{package}.accelerators").Accelerator
    accelerator = type(base)("NamedAccelerator", (_Accelerator, base), {})
    getattr(module, registry_name).register(registry.torch_type, accelerator)
    connector = getattr(module, connector_name)
    for chooser in ("_choose_auto_accelerator", "_choose_gpu_accelerator_backend"):
        setattr(connector, chooser, staticmethod(_Accelerator.name))
    patch(connector, "_choose_strategy", functools.partial(_on_our_device, module))
    patch(module.MixedPrecision, "__init__", _casting_on_our_device)


def _on_our_device(module: Any, choose: Function, connector: Any) -> Any:
    """Lightning runs an accelerator that it does not know on the CPU."""
    if isinstance(connector.accelerator, _Accelerator):
        return module.SingleDeviceStrategy(device=connector._parallel_devices[0])
    return choose(connector)


def _casting_on_our_device(
    init: Function, plugin: Any, precision: str, device: str, scaler: Any = None
) -> None:
    init(plugin, precision, registry.torch_type if device == "cuda" else device, scaler)

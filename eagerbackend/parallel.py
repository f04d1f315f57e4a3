"""Put a model on a device, split it across several, or replicate it."""

from eagerbackend._parallel.data_parallel import DataParallel, move_to_device
from eagerbackend._parallel.model_parallel import ModelParallel
from eagerbackend._parallel.naming import get_device
from eagerbackend._parallel.transfer import DeviceTransfer, OnDevice

__all__ = [
    "DataParallel",
    "DeviceTransfer",
    "ModelParallel",
    "OnDevice",
    "get_device",
    "move_to_device",
]

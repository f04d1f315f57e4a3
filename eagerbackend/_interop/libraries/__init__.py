"""Has other libraries use the named devices. Most know ``cuda``, and none knows ``iree``."""

import os

import torch

from eagerbackend._devices import registry
from eagerbackend._interop.libraries import lightning, safetensors, transformers


def install() -> None:
    # Or transformers would replace layers with downloaded binaries for the device's type.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    if registry.torch_type != "cuda":
        safetensors.install()
    if not torch.cuda.is_available():  # these take a CUDA device first
        transformers.install()
        lightning.install()

"""Has other libraries use the named devices. Most know ``cuda``, and none knows ``iree``."""

import torch

from eagerbackend._devices import registry
from eagerbackend._interop.libraries import lightning, safetensors, transformers


def install() -> None:
    is_cuda = registry.torch_type == "cuda"
    if not is_cuda:
        safetensors.install()
        if torch.cuda.is_available():  # a card of torch's own, which the libraries take first
            return
        transformers.choose_named_devices()
        lightning.install()
    transformers.use_plain_ops()

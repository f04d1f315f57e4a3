"""What the scripts share. None of them imports eagerbackend.

Each is run as ``script.py results.pt case...``, and saves what its cases return.
"""

import contextlib
import sys
import tempfile

import torch

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
ON_GPU = DEVICE.type != "cpu"


@contextlib.contextmanager
def watching(model, seen):
    """Adds the device and the dtype of each linear layer's result to `seen`."""

    def note(layer, inputs, result):
        seen.add((str(result.device), result.dtype))

    layers = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
    hooks = [layer.register_forward_hook(note) for layer in layers]
    yield
    for hook in hooks:
        hook.remove()


def main(cases):
    """A case takes a folder and a set for `watching`, and returns numbers."""
    path, *names = sys.argv[1:]
    backend, results = sys.modules.get("eagerbackend"), {}
    for name in names:
        torch.manual_seed(0)
        if backend:
            backend.reset_stats()
        with tempfile.TemporaryDirectory() as folder:
            values = cases[name](folder, seen := set())
        results[name] = {"values": values, "seen": seen}
        if backend:
            stats = backend.stats()
            results[name] |= {"ops": stats.compiled_ops, "fallbacks": dict(stats.fallback_reasons)}
    torch.save(results, path)

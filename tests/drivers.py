"""The Vulkan software that `make drivers` unpacks. Only CI has to have it."""

import os

import pytest

from tests.support import ROOT

CONDA, BACKPORTS = ROOT / "build/drivers/conda", ROOT / "build/drivers/backports"


def installed(path):
    if not path.exists() and not os.environ.get("CI"):
        pytest.skip("it needs `make drivers`")
    return path


def lavapipe_with_matrices():
    """The variables that make it a process's only device."""
    return {"VK_ICD_FILENAMES": installed(CONDA / "share/vulkan/icd.d/lvp_icd.x86_64.json")}


def validation():
    return {
        "VK_LAYER_PATH": installed(CONDA / "share/vulkan/explicit_layer.d"),
        "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
        "VK_LOADER_DEBUG": "layer",
        "LD_LIBRARY_PATH": CONDA / "lib",
    }


def radv(family):
    """A card of this family that compiles shaders, and runs none."""
    return {
        "VK_ICD_FILENAMES": installed(BACKPORTS / "usr/share/vulkan/icd.d/radeon_icd.json"),
        "LD_LIBRARY_PATH": BACKPORTS / "usr/lib/x86_64-linux-gnu",
        "RADV_FORCE_FAMILY": family,
    }

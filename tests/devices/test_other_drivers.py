"""A slice of the GPU's work on a second Vulkan driver, and under Khronos's validation."""

import os
from pathlib import Path

import pytest

from tests.support import require_device, run_python

SWIFTSHADER = Path("/usr/lib/chromium/vk_swiftshader_icd.json")
VALIDATION = Path("/usr/share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json")
# The first is for Debian's layer, and the others for later ones.
SYNCHRONISATION = {
    "VK_LAYER_ENABLES": "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT",
    "VK_KHRONOS_VALIDATION_VALIDATE_SYNC": 1,
    "VK_KHRONOS_VALIDATION_SYNCVAL_SHADER_ACCESSES_HEURISTIC": 1,
}

SLICE = """
    import torch.nn.functional as F
    from tests.support import check_kernel
    from tests.codegen.test_contractions import gradients

    def layers(x, weight):
        rows = F.linear(x, weight).tanh().softmax(1) * 9 + x.mean()
        return F.layer_norm(rows, [130]) + F.linear(x[0], weight)

    x, weight = torch.randn(33, 20), torch.randn(130, 20) / 4
    check_kernel(gradients(layers), x, weight, device="vulkan", rtol=1e-4, atol=1e-4)
    check_kernel(F.scaled_dot_product_attention, *torch.randn(3, 1, 2, 40, 8), device="vulkan")
    print(eb.device_of(eb.Tensor(x, "vulkan")).name)
"""


def installed(path, package):
    require_device("vulkan")
    if not path.exists() and not os.environ.get("CI"):
        pytest.skip(f"it needs Debian's {package}")
    return path


def test_swiftshader():
    """It has no optional types, and subgroups of another size than lavapipe's."""
    driver = installed(SWIFTSHADER, "chromium-common")
    assert "SwiftShader" in run_python(code=SLICE, VK_ICD_FILENAMES=driver).stdout


@pytest.mark.long
def validated(code, **environment):
    """What the layer says. A newer one than Debian's is found through `VK_LAYER_PATH`."""
    installed(VALIDATION, "vulkan-validationlayers")
    layer = "VK_LAYER_KHRONOS_validation"
    done = run_python(code=code, VK_INSTANCE_LAYERS=layer, VK_LOADER_DEBUG="layer", **environment)
    assert f"Inserted device layer {layer}" in done.stderr.replace('"', "")
    return done.stdout + done.stderr


def test_the_validation_layer_finds_nothing():
    assert "Validation Error" not in validated(SLICE)


def test_replayed_training_is_synchronised():
    code = """
        from tests.devices.repeated_steps import *
        check_training("vulkan", lambda: 0, keeps_losses=True)
        check_steps_in_flight("vulkan", 20), check_overwriting("vulkan")
    """
    said = validated(code, **SYNCHRONISATION)
    assert "Validation Error" not in said and "SYNC-HAZARD" not in said, said[-3000:]

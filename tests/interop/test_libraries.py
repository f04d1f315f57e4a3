"""Scripts for other libraries, unchanged on `cuda` and on `iree`, against native torch.

Naming devices changes torch for good, and the imports are slow, so each test is a process that runs
several cases of one file in `scripts`.
"""

import tempfile
from pathlib import Path

import pytest
import torch

from tests.support import DEVICES, ROOT, require_device, run_python

SCRIPTS = Path(__file__).with_name("scripts")
GPU = "vulkan" if "vulkan" in DEVICES else "cpu:1"
# By the end of a case's name. Its reference is in float32.
PRECISIONS = {"fp16": (torch.float16, 5e-3), "bf16": (torch.bfloat16, 2e-2)}
ON_IREE = f"""
import runpy, sys, eagerbackend
eagerbackend.register_torch_devices({GPU!r})
sys.path[0] = {str(SCRIPTS)!r}
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
STARTS = {
    "native": (),
    "cuda": ("-m", "eagerbackend", "run", "--as-cuda", "--device", GPU),
    "two": ("-m", "eagerbackend", "run", "--as-cuda", "--device", f"{GPU},cpu:0"),
    "iree": ("-c", ON_IREE),
}
_native = {}


def run(way, script, cases):
    with tempfile.NamedTemporaryFile() as results:
        given = *STARTS[way], SCRIPTS / f"use_{script}.py", results.name, *cases
        run_python(*given, timeout=900, HF_HUB_OFFLINE=1)
        return torch.load(results.name)


def check(way, script, cases):
    require_device(GPU)
    if missing := [case for case in cases.split() if case not in _native]:
        _native.update(run("native", script, missing))
    places = {"cuda": ["cuda:0"], "two": ["cuda:0", "cuda:1"], "iree": ["iree:0"]}[way]
    for case, ours in run(way, script, cases.split()).items():
        dtype, tolerance = PRECISIONS.get(case.rpartition("_")[2], (torch.float32, 1e-3))
        assert ours["seen"] == {(place, dtype) for place in places}, case
        assert ours["values"] == pytest.approx(_native[case]["values"], abs=tolerance), case
        assert ours["ops"] > 50 and (GPU != "vulkan" or not ours["fallbacks"]), (case, ours)


def test_transformers_trains_in_half_precision_and_writes():
    check("cuda", "transformers", "trainer_fp16 pipeline generate")


@pytest.mark.long
def test_transformers_accelerate_and_peft():
    cases = """trainer trainer_bf16 trainer_compiled resume_fp16 written_for_ampere lora pipeline_0
        pipeline_auto static_cache offload sample accelerate_fp16 accelerate_bf16"""
    check("cuda", "transformers", cases)


@pytest.mark.long
def test_transformers_on_two_devices():
    """In float32, since `Trainer` has no autocast around `nn.DataParallel`."""
    check("two", "transformers", "trainer split")


@pytest.mark.long
def test_transformers_on_iree():
    check("iree", "transformers", "trainer_bf16 lora pipeline pipeline_auto generate")


@pytest.mark.long
def test_a_model_from_before_the_devices_were_named_fetches_no_kernels(tmp_path):
    code = f"""
        import transformers as t
        sizes = dict(hidden_size=8, intermediate_size=8, num_attention_heads=2, num_hidden_layers=1)
        t.LlamaModel(t.LlamaConfig(vocab_size=4, **sizes)).save_pretrained({str(tmp_path)!r})
        model = t.AutoModel.from_pretrained({str(tmp_path)!r})
        eb.register_torch_devices("cpu", name="cuda")
        print(model.cuda().train().eval().device)
    """
    assert run_python(code=code, HF_HUB_OFFLINE=1).stdout == "cuda:0\n"


@pytest.mark.long
@pytest.mark.parametrize("way", ["cuda", "iree"])
def test_lightning(way):
    check(way, "lightning", "lightning lightning_fp16 fabric_bf16")


@pytest.mark.long
def test_diffusers():
    check("cuda", "diffusers", "image_fp16 offloaded_image_fp16 gpu_generator_fp16")


@pytest.mark.parametrize("name", ["cuda", pytest.param("iree", marks=pytest.mark.long)])
def test_sparse_tensors_compiling_and_safetensors(name):
    require_device(GPU)
    cases = Path(__file__).with_name("named_device_cases.py")
    run_python("-m", "pytest", cases, "--tb=short", timeout=900, DEVICE_NAME=name)


@pytest.mark.long
def test_the_example_learns_on_cuda():
    require_device(GPU)
    done = run_python(*STARTS["cuda"], ROOT / "examples/cuda_script.py", EAGERBACKEND_STRICT=1)
    *_, accuracy, memory = done.stdout.splitlines()
    assert float(accuracy.split("%")[0]) > 90 and "MiB" in memory

"""The runtimes that people export to: ONNX Runtime and OpenVINO, in float32 on torch's threads.

They are the `bench` extra. Nothing else may import them, since their telemetry is turned off here.
"""

import contextlib
import hashlib
import importlib.util
import os
import sys

import torch

from benchmarks import provenance

EXPORTS = provenance.ROOT / "build/exports"


def exported(name, key, write):
    """The file that `write(path)` makes, which is kept for as long as `key` stays the same."""
    path = EXPORTS / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:12]}-{name}"
    if not path.exists():
        EXPORTS.mkdir(parents=True, exist_ok=True)
        with contextlib.redirect_stdout(sys.stderr):
            write(partial := path.with_name(f"partial-{path.name}"))
        partial.replace(path)
    return path


def onnx_runtime(path, inputs):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    feed = {own.name: x.numpy() for own, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: torch.from_numpy(session.run(None, feed)[0])


def openvino(path, inputs):
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    sys.modules["openvino_telemetry"] = None  # older releases lack the variable, but have a stub
    import openvino

    options = {
        "INFERENCE_PRECISION_HINT": "f32",  # it would take bfloat16 where the processor has it
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = openvino.Core().compile_model(path, "CPU", options).create_infer_request()
    feed = [x.numpy() for x in inputs]
    return lambda: torch.from_numpy(request.infer(feed, share_inputs=True, share_outputs=True)[0])


RUNTIMES = {"onnxruntime": onnx_runtime, "openvino": openvino}


def steps(name, model, inputs, source):
    """A step for each runtime that is installed. `source` is the text that defines the model."""

    def export(path):
        torch.onnx.export(model, tuple(inputs), path, external_data=False, verbose=False)

    key = source, provenance.versions()
    return {
        package: start(exported(f"{name}.onnx", key, export), inputs)
        for package, start in RUNTIMES.items()
        if importlib.util.find_spec(package)
    }

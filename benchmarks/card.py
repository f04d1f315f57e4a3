"""What a GPU costs the host, and the memory taken from its driver, on an imitated Vulkan card.

The card is `tests/fake_discrete_gpu.cpp`. With NO_WORK it drops every kernel, as an infinitely fast
GPU would. The results are then wrong, so they are checked in a run of their own.
"""

import contextlib
import ctypes
import functools
import json
import os
import random
import subprocess
import tempfile
from pathlib import Path

import torch

import eagerbackend as eb
from benchmarks import fresh, narrow_models
from benchmarks.measure import Contestant, Unavailable, race, warm_up
from benchmarks.programs import programs_in
from benchmarks.provenance import ROOT

PROGRAMS = programs_in(narrow_models)
WAYS = "set_backend", "iree:0", "cuda:0"
_LIBRARY = "card.so"


@contextlib.contextmanager
def installed():
    """The variables under which the card is a process's only Vulkan device."""
    with tempfile.TemporaryDirectory() as folder:
        library, manifest = Path(folder, _LIBRARY), Path(folder, "card.json")
        flags = "-std=c++17", "-O2", "-shared", "-fPIC", "-o", library
        try:
            ctypes.CDLL("libvulkan_lvp.so")
            subprocess.run(["c++", *flags, ROOT / "tests/fake_discrete_gpu.cpp"], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise Unavailable(f"it needs lavapipe, c++ and Vulkan's header ({error})") from None
        driver = {"library_path": str(library), "api_version": "1.3.0"}
        manifest.write_text(json.dumps({"file_format_version": "1.0.0", "ICD": driver}))
        yield {"VK_ICD_FILENAMES": str(manifest)}


def counters():
    return ctypes.CDLL(str(Path(os.environ["VK_ICD_FILENAMES"]).with_name(_LIBRARY)))


class OnTorchDevice(Contestant):
    """Its tensors say where they live, so it needs no backend."""

    def active(self):
        return contextlib.nullcontext()


def contestants(name, way):
    def set_up(backend, device):
        torch.manual_seed(0)
        with eb.backend(backend):
            return PROGRAMS[name](device)

    native = Contestant(set_up(None, "cpu"))
    if way == "set_backend":
        return {
            "native": native,
            "fused": Contestant(set_up("vulkan", "cpu"), "vulkan", reads=True),
        }
    eb.register_torch_devices(["vulkan"], name=way.partition(":")[0])
    return {"native": native, "fused": OnTorchDevice(set_up(None, way), "vulkan", reads=True)}


def check_results(way):
    """Returns how many ops the kernels of a step compute. It needs a process of its own."""

    def check(name):
        runners = contestants(name, way)
        warm_up(runners, tolerance=1e-3, steps=2)
        eb.reset_stats()
        warm_up(runners, tolerance=1e-3, steps=1)
        return eb.stats().compiled_ops

    return {name: check(name) for name in PROGRAMS}


def time_the_host(way, name, ops, steps=50):
    """In a process of its own: a dropped kernel leaves what was in its result's memory, and the
    freed weights of another model are no valid labels."""
    torch.set_num_threads(1)  # ops this small only lose by more
    runners = contestants(name, way)
    times = race(runners, tolerance=None, rounds=9, seconds_a_turn=1)
    eb.reset_stats()
    before = counters().fake_dispatches()
    runners["fused"].run(steps)
    recorded, stats = counters().fake_dispatches() - before, eb.stats()
    assert stats.compiled_ops == steps * ops, f"{name} went another way:\n{stats}"
    return {"times": times, "launches": stats.launches / steps, "recorded": recorded / steps}


def host_cost():
    with installed() as variables:
        ops = {way: fresh.call(check_results, way, environment=variables) for way in WAYS}
        idle = {"environment": variables | {"NO_WORK": "1"}, "allocator": "keeping"}
        timed = functools.partial(fresh.call, time_the_host, **idle)
        return {way: {name: timed(way, name, ops[way][name]) for name in PROGRAMS} for way in WAYS}


def train_with_changing_lengths(steps):
    eb.set_backend("vulkan")
    sizes = {"vocab_size": 8192, "hidden_size": 384, "intermediate_size": 1024}
    model = narrow_models.llama(num_hidden_layers=8, num_attention_heads=6, **sizes)
    optimizer = torch.optim.AdamW(model.parameters())
    for length in random.Random(0).sample(range(32, 513), steps):
        narrow_models.training_step(model, optimizer, torch.randint(8192, (4, length)))
    eb.synchronize()
    assert eb.stats().launches > 100 * steps, eb.stats()
    return {"in use": eb.memory_info().peak, "taken": counters().fake_peak_mebibytes() << 20}


def memory(steps=100):
    """Both are peaks. What is taken counts all of the card's heaps, so staging buffers too."""
    with installed() as variables:
        idle = variables | {"NO_WORK": "1"}
        return fresh.call(train_with_changing_lengths, steps, environment=idle)

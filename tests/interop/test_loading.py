"""Weights that are loaded under a backend belong to it alone, and writes to them are seen."""

import io
import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import eagerbackend as eb
from eagerbackend._runtime.storage import cell_of
from tests.support import assert_same

SIDE = 300  # too large for a plain operand to be copied


def assert_owned(device, *tensors):
    assert tensors
    for t in tensors:
        assert str(eb.device_of(t)).startswith(device) and not cell_of(t).loans


def saved(state, path, **options):
    torch.save(state, path, **options)
    return path


def saved_safely(state, path):
    safetensors.torch.save_file(state, path)
    return path


def in_threads(state, path):
    with safetensors.safe_open(saved_safely(state, path), "pt") as file:
        names = file.keys()
        with ThreadPoolExecutor(2) as pool:
            values = pool.map(lambda name: file.get_slice(name)[...], names)
            return dict(zip(names, values, strict=True))


LOADERS = {
    "zip": lambda state, path: torch.load(saved(state, path), map_location="cpu"),
    "mmap": lambda state, path: torch.load(saved(state, path), mmap=True),
    "legacy": lambda state, path: torch.load(
        saved(state, path, _use_new_zipfile_serialization=False), weights_only=False
    ),
    "safetensors": lambda state, path: safetensors.torch.load_file(saved_safely(state, path)),
    "safetensors_pread": lambda state, path: safetensors.torch.load_file(
        saved_safely(state, path), backend="pread"
    ),
    "safetensors_bytes": lambda state, path: safetensors.torch.load(safetensors.torch.save(state)),
    "safetensors_threads": in_threads,
}


@pytest.mark.parametrize("loader", LOADERS)
def test_loaded_weights_stay_and_writes_are_seen(loader, device, tmp_path):
    native = nn.Linear(SIDE, SIDE)
    eb.set_backend(device)
    state = LOADERS[loader](native.state_dict(), tmp_path / "weights")
    on_disk = [path.read_bytes() for path in tmp_path.iterdir()]
    net = nn.Linear(SIDE, SIDE, device="meta")
    net.load_state_dict(state, assign=True)
    assert_owned(device, *net.parameters(), *state.values())

    eb.reset_stats()
    results = [net.weight * 2]
    assert eb.stats().launches == 0
    eb.synchronize()
    assert eb.stats().compiled_ops > 0 and eb.stats().bytes_to_device < 1024
    net.weight.data.add_(1)
    results.append(net.weight * 2)
    net.weight.detach().numpy()[:] += 1
    results.append(net.weight * 2)
    state["weight"].add_(1)
    results.append(net.weight * 2)
    assert_owned(device, net.weight)
    eb.set_backend(None)
    assert_same(results, [(native.weight + i) * 2 for i in range(4)])
    assert on_disk == [path.read_bytes() for path in tmp_path.iterdir()]


def test_whole_modules_keep_their_ties_and_views(device):
    net, file = nn.Sequential(nn.Linear(SIDE, SIDE), nn.Linear(SIDE, SIDE)), io.BytesIO()
    net[1].weight, net.row = net[0].weight, net[0].weight.detach()[1]
    torch.save(net, file)
    eb.set_backend(device)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_owned(device, *loaded.parameters(), loaded.row)
    assert loaded[0].weight is loaded[1].weight and isinstance(loaded[0].weight, nn.Parameter)
    loaded.row.zero_()
    (loaded[0].weight * 3).sum().backward()
    assert loaded[1].weight[1].count_nonzero() == 0 and loaded[1].weight.grad[0, 0] == 3


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_memory_that_others_can_write_still_aliases(device, tmp_path):
    values, array, buffer = torch.zeros(SIDE, SIDE), np.zeros(SIDE**2, np.float32), bytearray(4)
    path = saved({"tensor": values, "storage": values.storage()}, tmp_path / "both")
    alone = saved(values, tmp_path / "alone")
    eb.set_backend(device)
    loaded = torch.load(path, weights_only=False)
    weight, view = nn.Parameter(torch.from_numpy(array)), torch.frombuffer(buffer, dtype=torch.int8)
    loaded["storage"][0] = array[0] = buffer[0] = 7
    assert (loaded["tensor"] + 1)[0, 0] == (weight + 1)[0] == (view + 1)[0] == 8
    with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
        torch.load(alone, mmap=True).add_(1)
    assert torch.load(alone)[0, 0] == 1


def test_reading_one_entry_twice(device, tmp_path):
    path = saved_safely({"w": torch.ones(SIDE, SIDE)}, tmp_path / "weights")
    eb.set_backend(device)
    with safetensors.safe_open(path, "pt") as file:
        earlier = file.get_tensor("w") + 1
        first, second = file.get_tensor("w"), file.get_tensor("w")
        first.zero_()
        assert second[0, 0] == 0 and earlier[0, 0] == 2
        with eb.backend(None):
            assert type(file.get_tensor("w")) is torch.Tensor


def test_parameters_rebuilt_from_their_class():
    eb.set_backend("cpu")
    old = nn.Linear(2, 2).weight
    empty = type(old)(old.to("meta"), requires_grad=True, **vars(old))
    frozen = type(old)(torch.ones(2, 2), requires_grad=False)
    assert empty.is_meta and isinstance(frozen, nn.Parameter) and not frozen.requires_grad
    assert_owned("cpu", frozen)


def test_default_device_still_reaches_asarray():
    eb.set_backend("cpu")
    with torch.device("meta"):
        assert torch.asarray([1.0]).is_meta


@pytest.mark.parametrize("stored", [torch.float32, torch.float16])
def test_from_pretrained(stored, device, tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=4096, n_positions=8)
    transformers.GPT2LMHeadModel(config).to(stored).save_pretrained(tmp_path)
    expected = transformers.GPT2LMHeadModel.from_pretrained(tmp_path, dtype=torch.float32)
    eb.set_backend(device)
    model = transformers.GPT2LMHeadModel.from_pretrained(tmp_path, dtype=torch.float32)
    assert_owned(device, *model.parameters(), *model.buffers())
    assert model.lm_head.weight is model.transformer.wte.weight
    assert_same(dict(model.state_dict()), dict(expected.state_dict()))

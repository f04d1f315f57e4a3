"""Asking where a tensor lies leaves it on its device, and a kept address stays good."""

import collections
import copy
import ctypes
import io
import operator
import types

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils.data import DataLoader

import eagerbackend as eb
from tests.support import assert_identical, run_python

WIDTH = 384  # a weight is too large to be copied for each op


def tied_net():
    net = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3)))
    net[2].weight = net[0].weight
    return net


def compared(net, folder):
    first, second, third = (layer.weight for layer in net)
    return first.data_ptr() == third.data_ptr(), first.data_ptr() == second.data_ptr()


def counted(net, folder):
    weights = list(net.state_dict().values())
    return (
        len({t.data_ptr() for t in weights}),
        len(sorted(t.data_ptr() for t in weights)),
        sum({t.data_ptr(): t.numel() for t in weights}.values()),
    )


def seen_before(net, folder):
    seen, total = set(), 0
    for t in net.state_dict().values():
        storage = t.untyped_storage()
        key = t.device, storage.data_ptr()
        if key not in seen:
            seen.add(key)
            total += storage.nbytes()
    return total


def place_of(t):
    return t.storage().data_ptr() if t.dim() else None


def grouped(net, folder):
    groups = collections.defaultdict(list)
    for name, t in net.state_dict().items():
        groups[place_of(t)].append(name)
    return list(groups.values())


def listed(net, folder):
    places = {name: t.data_ptr() for name, t in net.state_dict().items()}
    starts = []
    for t in net.parameters():
        starts.append(t[1].data_ptr() - t.untyped_storage().data_ptr())
    return places["0.weight"] == places["2.weight"], starts == [4 * WIDTH] * 2


def measured(net, folder):
    return [(t.untyped_storage().nbytes(), t.data_ptr() % 16) for t in net.parameters()]


def saved_by_safetensors(net, folder):
    safetensors.torch.save_model(net, folder / "net")
    with eb.backend(None):
        stored = safetensors.torch.load_file(folder / "net")
    return {name: t[-1].tolist() for name, t in stored.items()}


def saved_to_bytes(net, folder):
    return safetensors.torch.save(net[1].state_dict())


def saved_by_torch(net, folder):
    torch.save(net, file := io.BytesIO())
    return len(file.getvalue()) // WIDTH**2, copy.deepcopy(net)[2].weight[0].tolist()


def saved_in_shards(net, folder):
    dcp.save(net.state_dict(), checkpoint_id=folder / "shards", no_dist=True)
    return from_shards(folder)


def from_shards(folder):
    with eb.backend(None):
        stored = {"1.weight": torch.empty(WIDTH, WIDTH)}
        dcp.load(stored, checkpoint_id=folder / "shards", no_dist=True)
    return stored["1.weight"][-1].tolist()


def saved_in_the_background(net, folder):
    dcp.async_save(net.state_dict(), checkpoint_id=folder / "shards", no_dist=True).result()
    return from_shards(folder)


QUERIES = [
    compared, counted, seen_before, grouped, listed, measured, saved_by_safetensors, saved_to_bytes,
    saved_by_torch, saved_in_shards, saved_in_the_background,
]  # fmt: skip


def assert_resident(weights):
    for _ in range(2):
        eb.synchronize()
        eb.reset_stats()
        with torch.no_grad():
            for weight in weights:
                weight.neg_().neg_()
        assert eb.stats().launches == 0  # pending, and so free to fuse
        eb.synchronize()
    assert eb.stats().launches and eb.stats().bytes_to_device + eb.stats().bytes_to_host == 0


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("query", QUERIES)
def test_weights_stay_on_their_device(device, query, tmp_path):
    net = tied_net()
    expected = query(net, tmp_path)
    with eb.backend(device):
        assert query(eb.to(net, device), tmp_path) == expected
        assert_resident(list(net.parameters()))


def test_save_pretrained_leaves_weights_on_their_device(device, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=2048, n_embd=48, n_layer=1, n_positions=8))
    expected = copy.deepcopy(model.state_dict())
    with eb.backend(device):
        eb.to(model, device).save_pretrained(tmp_path)
        assert_resident(list(model.parameters()))
    assert_identical(GPT2LMHeadModel.from_pretrained(tmp_path).state_dict(), expected)


def test_a_script_that_looks_for_ties(gpu):
    code = f"""
        x = eb.Tensor(torch.ones(1 << 18), {gpu!r})
        seen = set()
        for t in x, x.view(2, -1):
            address = t.data_ptr()
            seen.add(address)
        x.neg_().neg_()
        print(len(seen), eb.stats().launches)
    """
    assert run_python(code=code).stdout == "1 0\n"


def test_addresses_that_a_callback_returns(device):
    x, addresses = eb.Tensor(torch.ones(1 << 18), device), lambda *ts: [t.data_ptr() for t in ts]
    count = len(set(addresses(x, x[:1], x[1:])))
    assert count == 2
    assert_resident([x])


def test_a_query_that_python_has_specialized():
    net = eb.to(tied_net(), "cpu")
    assert len({counted(net, None) for _ in range(100)}) == 1
    assert_resident(list(net.parameters()))


def test_an_address_outlasts_ops(device):
    x = eb.Tensor(torch.ones(1 << 18), device)
    before = {x.data_ptr()}
    x.neg_().neg_()
    assert_resident([x])
    storage = x.untyped_storage()
    is_there = {x.data_ptr()} == {storage.data_ptr()} == before
    assert is_there
    storage.resize_(8 << 18)
    assert x[-1].item() == 1


def test_a_storage_that_is_held_follows_ops(device):
    x = eb.Tensor(torch.zeros(1 << 18, dtype=torch.uint8), device)
    measured = x.untyped_storage()
    before = measured.data_ptr()
    x.add_(1)
    is_there = before == measured.data_ptr() == x.data_ptr()
    assert is_there
    written = x.untyped_storage()
    x.add_(1)
    written[0] = 7
    assert x[:2].tolist() == [7, 2]


@pytest.mark.long
def test_a_forked_child_updates_a_tensor_whose_address_is_known(gpu):
    x = eb.Tensor(torch.ones(1 << 18), gpu)
    x.data_ptr()
    loader = DataLoader([x], None, num_workers=1, collate_fn=lambda t: t.neg_()[1 << 17].item())
    assert list(loader) == [-1]


def floats_at(address):
    return (ctypes.c_float * 4).from_address(address)


def through_a_check(x):
    address = x.data_ptr()
    if address == 0 or address % 4 or address in {1}:
        raise ValueError(f"{address}")
    return floats_at(address)


def through_containers(x):
    found, table = [], {}
    found.append((x.data_ptr() + 4, "x"))
    for address, name in sorted(found):
        table[name] = address - 4
    return floats_at(*table.values())


def through_a_closure(x):
    def later():
        return floats_at(address)

    address = x.data_ptr()
    return later()


def through_an_attribute(x):
    holder = types.SimpleNamespace()
    holder.address = x.untyped_storage().data_ptr() if x.dim() else 0
    return floats_at(holder.address)


def through_c(x):
    found = []
    found.extend(map(operator.methodcaller("data_ptr"), [x]))
    return floats_at(found[0])


def through_numpy(x):
    class Exposed:
        @property
        def __array_interface__(self):
            return {"data": (x.data_ptr(), False), "shape": (4,), "typestr": "<f4"}

    return np.asarray(Exposed())


def through_a_lookalike(x):
    found = []
    registry = types.SimpleNamespace(add=found.append)
    registry.add(x.data_ptr())
    return floats_at(found[0])


def through_a_set(x):
    return [floats_at(address) for address in {t.data_ptr() for t in [x]}][0]  # noqa: RUF015


def through_the_keys(x):
    sizes = {}
    sizes[x.data_ptr()] = 4
    for address in sizes:
        return floats_at(address)


def through_an_alias(x):
    kept = found = []
    found.append(x.data_ptr())
    return floats_at(kept[0])


def through_a_comprehension(x):
    return floats_at({i: t.data_ptr() for i, t in enumerate([x])}[0])


def through_a_generator(x):
    return floats_at(max(t.data_ptr() for t in [x]))


def through_text(x):
    return floats_at(int(f"0x{x.data_ptr():x}", 16))


def through_hex(x):
    return floats_at(int(hex(x.data_ptr()), 16))


def through_its_name(x):
    address = x.data_ptr()
    return floats_at(eval("address")) if address else None


def through_a_storage(x):
    with eb.backend(None):
        return torch.empty(0).set_(x.untyped_storage())


@pytest.mark.parametrize("keep", [v for k, v in dict(vars()).items() if k.startswith("through_")])
def test_a_kept_address_shares_memory(device, keep):
    x = eb.Tensor(torch.ones(1 << 18), device)
    assert_resident([x])
    values = keep(x)
    x.neg_()
    early = x.neg()
    assert values[1] == -1
    values[0] = 5
    assert (early[0].item(), x.neg()[0].item()) == (1, -5)

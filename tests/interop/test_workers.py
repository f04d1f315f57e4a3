"""Tensors go to other processes, in messages and through a fork."""

import multiprocessing
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import eagerbackend as eb
from eagerbackend._interop import forking
from tests.support import run_python

SENDER = """
import sys, torch, torch.multiprocessing as mp, eagerbackend as eb
from concurrent.futures import ProcessPoolExecutor
from torch.utils.data import DataLoader, TensorDataset

def update(rank, net, x, view, inbox, outbox):
    assert isinstance(net.weight, torch.nn.Parameter) and net.weight.requires_grad
    with torch.no_grad():
        net.weight.zero_()
    x.neg_()
    outbox.put((view.tolist(), str(x.device), inbox.get().neg_().tolist()))

def negated(t):
    return -t

if __name__ == "__main__":
    place = "cpu"
    if sys.argv[2] == "named":
        eb.register_torch_devices(["cpu:1", sys.argv[1]])
        place = "iree:1"
    else:
        eb.set_backend(sys.argv[1])
    net, x = torch.nn.Linear(2, 1).to(place), -torch.arange(1 << 15, device=place).float()
    sent, context = -x[:2], mp.get_context("spawn")
    inbox, outbox = context.Queue(), context.SimpleQueue()
    inbox.put(sent)
    mp.spawn(update, (net, x, x[1:3], inbox, outbox))
    print(outbox.get(), net.weight.tolist(), (-x)[2].item(), sent.tolist())
    with ProcessPoolExecutor(1, mp.get_context("forkserver")) as pool:
        print(pool.submit(negated, -x[:2]).result().tolist(), pool.submit(len, x[:0] * 2).result())
        print(type(pool.submit(negated, -net.weight).exception()).__name__)
    data = TensorDataset(-x[:2], torch.arange(2, device=place))
    for method in "fork", "spawn":
        for batch in DataLoader(data, 2, num_workers=1, multiprocessing_context=method):
            print([t.tolist() for t in batch])
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("device", "kind", "place"),
    [("cpu", "backend", "cpu"), ("vulkan", "backend", "cpu"), ("vulkan", "named", "iree:1")],
    indirect=["device"],
)
def test_sent_tensors_share_their_memory(device, kind, place, tmp_path):
    (script := tmp_path / "script.py").write_text(SENDER)
    assert run_python(script, device, kind).stdout.splitlines() == [
        f"([1.0, 2.0], '{place}', [-0.0, -1.0]) [[0.0, 0.0]] -2.0 [-0.0, -1.0]",
        "[0.0, 1.0] 0",
        "RuntimeError",
        *["[[-0.0, -1.0], [0, 1]]"] * 2,
    ]


SIZE = 1 << 15
TABLES = {}


class Rows:
    def __init__(self, own):
        self.own = own

    def __len__(self):
        return 2

    def __getitem__(self, i):
        return self.own[i][0] + TABLES["global"][0]


def table(value, device):
    return eb.Tensor(torch.full((SIZE,), float(value)), device)


@pytest.fixture
def frozen_model(gpu):
    yield eb.to(nn.Linear(1024, 1024), gpu).requires_grad_(False)
    TABLES.clear()


def test_a_forked_worker_reads_all_of_its_data(gpu, frozen_model, monkeypatch):
    monkeypatch.setattr(forking, "GUESSED_BYTES", 0)
    TABLES["global"], scale = table(10, gpu), nn.Parameter(table(2, gpu))
    rows = Rows([table(1, gpu), table(2, gpu)])
    loader = DataLoader(rows, num_workers=2, collate_fn=lambda batch: (batch[0] * scale[0]).item())
    assert [*loader, *loader] == [22, 24] * 2
    assert eb.stats().bytes_to_host == 4 * 4 * SIZE
    eb.reset_stats()
    assert rows.own[0].neg()[0].item() == -1 and not eb.stats().bytes_to_device


def test_a_fork_does_not_copy_a_model_for_nothing(frozen_model):
    subprocess.run([sys.executable, "-c", ""], preexec_fn=int, check=True)
    assert eb.stats().bytes_to_host == 0
    assert [batch.item() for batch in DataLoader([1, 2], num_workers=1)] == [1, 2]
    assert eb.stats().bytes_to_host < frozen_model.weight.nbytes


def first_of(name):
    return TABLES[name][0].item()


def test_a_pool_reads_data_that_its_tasks_name_later(gpu, frozen_model, monkeypatch):
    monkeypatch.setattr(forking, "GUESSED_BYTES", 0)
    TABLES.update(data=table(3, gpu), weight=frozen_model.weight[0])
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(first_of, ["data"]) == 3
        with pytest.raises(eb.DeviceError, match="forked process"):
            pool.apply(first_of, ["weight"])

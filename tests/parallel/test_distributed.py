"""torch.distributed on backend tensors: two processes, with gloo on loopback."""

import re

import pytest

from tests.support import ROOT, run_python

WORKER = """
import copy, sys, torch, torch.distributed as dist, eagerbackend as eb
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from tests.support import assert_same

dist.init_process_group("gloo")
rank, device = dist.get_rank(), sys.argv[1]

def collectives(put):
    x = put(torch.arange(4.0)) + rank
    before, total, sent = x * 2, x.clone(), x * 3
    work = dist.all_reduce(total[1:], async_op=True)
    dist.broadcast(sent, 1)
    work.wait()
    parts, joined, received = [x * 0, x * 0], x.new_empty(8), x * 0
    dist.all_gather(parts, x + 1)
    dist.all_gather_into_tensor(joined, x)
    dist.send(x, 1) if rank == 0 else dist.recv(received, 0)
    objects = [None, None]
    dist.all_gather_object(objects, {"rank": rank})
    dist.barrier()
    return [before, total + 1, sent, *parts, joined, received, torch.tensor(objects[1]["rank"])]

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.used = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, affine=False), nn.Linear(4, 2))
        self.spare = nn.Linear(2, 2)

    def forward(self, x):
        return self.used(x)

def train(put, **options):
    torch.manual_seed(rank)  # the first process's weights have to win
    model = DistributedDataParallel(put(Net()), find_unused_parameters=True, **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        with model.no_sync():
            model(torch.randn(6, 4)).tanh().mean().backward()
        model(torch.randn(6, 4)).tanh().mean().backward()
        optimizer.step()
    return dict(model.state_dict())

for case in (collectives, train, lambda put: train(put, gradient_as_bucket_view=True)):
    expected = case(lambda x: x)
    assert_same(case(lambda x: eb.to(x, device)), expected)
    with eb.backend(device):
        assert_same(case(lambda x: x), expected)
assert eb.stats().launches > 0
dist.destroy_process_group()
"""


def torchrun(script, device):
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"
    return run_python(*launcher, "--nproc-per-node", 2, script, device, GLOO_SOCKET_IFNAME="lo")


@pytest.mark.long
def test_two_processes_match_one_on_the_whole_batch(device):
    printed = torchrun(ROOT / "examples/distributed.py", device).stdout
    assert re.search(rf"2 processes on {device}:0, [1-9]\d* launches", printed)
    assert float(printed.split()[-1]) < 1e-5


@pytest.mark.long
def test_collectives_and_ddp_options(device, tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    torchrun(tmp_path / "worker.py", device)

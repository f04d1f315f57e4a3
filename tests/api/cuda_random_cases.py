"""Draws and generators on devices named `cuda`. `test_cuda_random` runs them in a new process."""

import copy
import pickle
import struct

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import eagerbackend as eb
from eagerbackend._core import cpp
from eagerbackend._interop import device_type
from tests.frontend.test_kernel_random import common_draws
from tests.frontend.test_matcher import python_calls
from tests.support import DEVICES, assert_identical

NAMES = ["cpu:0", "vulkan:0" if "vulkan" in DEVICES else "cpu:1"]
eb.register_torch_devices(NAMES, name="cuda")


@pytest.fixture(params=["cuda:0", "cuda:1"])
def place(request):
    return torch.device(request.param)


def sample(place="cuda", **options):
    return torch.rand(4, device=place, **options).tolist()


def test_draws_stay_on_the_device_and_leave_the_cpus_stream_alone(place):
    before, x = torch.get_rng_state(), torch.full((4, 6, 5), 0.5, device=place)
    made = [
        torch.randn(3, device=place), torch.randint(5, (3,), device=place), torch.rand_like(x),
        torch.randperm(6, device=place), torch.normal(0, 1, (3,), device=place), x.bernoulli(),
        torch.normal(x, x), x[0].multinomial(1), x[0].multinomial(2), x.clone().exponential_(),
        torch.rand(3, out=x.new_empty(3)), nn.init.kaiming_uniform_(torch.empty_like(x)),
        F.dropout(x), F.dropout(x.clone(), inplace=True), F.dropout1d(x),
        F.alpha_dropout(x, training=True), F.scaled_dot_product_attention(x, x, x, dropout_p=0.1),
    ]  # fmt: skip
    eb.synchronize()
    assert {t.device for t in made} == {place}
    assert (eb.stats().fallback_ops, eb.stats().bytes_to_device) == ({}, 0)
    assert torch.equal(torch.get_rng_state(), before)


def test_each_device_has_its_own_stream():
    first, second = sample("cuda:0"), sample("cuda:0")
    assert first != second
    torch.manual_seed(0)
    torch.rand(3)
    assert [sample("cuda:1"), sample("cuda:0"), sample("cuda:1")] == [first, first, second]
    with torch.cuda.device(1):
        torch.cuda.manual_seed(7)
        assert torch.cuda.initial_seed() == 7
        assert sample() == sample("cuda:1", generator=torch.Generator("cuda").manual_seed(7))
    assert (torch.cuda.initial_seed(), sample()) == (0, second)
    torch.cuda.seed_all()
    assert len({0, 7, *(g.initial_seed() for g in torch.cuda.default_generators)}) == 3


def test_states_are_a_seed_and_an_offset_as_nvidias_are(place):
    torch.cuda.manual_seed_all(2**63 + 5)
    sample(place)
    states, expected = torch.cuda.random.get_rng_state_all(), sample(place)
    assert struct.unpack("QQ", states[place.index].numpy()) == (2**63 + 5, 4)
    torch.manual_seed(1)
    torch.cuda.set_rng_state_all(states)
    with torch.random.fork_rng(devices=[place]):
        assert sample(place) == expected
    assert sample(place) == expected
    with pytest.raises(RuntimeError, match="wrong size"):
        torch.cuda.set_rng_state(torch.get_rng_state(), place)


def test_own_generators(place):
    own, before = torch.Generator(place), torch.cuda.get_rng_state(place)
    assert own.manual_seed(3) is own and own.device == place
    sample(place, generator=own)
    copies = [pickle.loads(pickle.dumps(own)), copy.deepcopy(own), own.clone_state()]
    copies.append(torch.Generator(place).set_state(own.get_state()))
    expected = sample(place, generator=own)
    assert [sample(place, generator=other) for other in copies] == [expected] * 4
    assert torch.equal(torch.cuda.get_rng_state(place), before)
    if device_type.library is not None:
        with pytest.raises(RuntimeError, match="Expected a 'cpu' device type for generator"):
            sample("cpu", generator=own)
    with pytest.raises(RuntimeError, match="Expected a 'cuda' device type for generator"):
        sample(place, generator=torch.Generator())


def test_what_torch_draws_follows_the_devices_generator(place):
    def draw(seed):
        torch.cuda.manual_seed_all(seed)
        rates, own = torch.full((50,), 9.0, device=place), torch.Generator(place).manual_seed(seed)
        shares = torch.distributions.Beta(rates, rates).sample()
        return [x.tolist() for x in (torch.poisson(rates), torch.poisson(rates, own), shares)]

    before = torch.get_rng_state()
    assert draw(1) == draw(1) != draw(2)
    assert torch.equal(torch.get_rng_state(), before)
    assert "aten.poisson.default" in eb.stats().fallback_ops


def test_the_option_brings_back_the_cpus_stream(place):
    def draw(place):
        torch.manual_seed(0)
        own = torch.Generator().manual_seed(1)
        x = torch.randn(40, device=place)
        return F.dropout(x).tolist(), sample(place, generator=own), sample(place)

    with eb.configure(kernel_random=False):
        assert draw(place) == draw(place) == draw("cpu")
        own = [torch.Generator(place).manual_seed(1) for _ in "ab"]
        assert sample(place, generator=own[0]) == sample(place, generator=own[1])


def test_the_matcher_draws_what_python_does(place):
    def draw(**options):
        torch.manual_seed(0)
        with eb.configure(**options):
            made, layouts, state = common_draws(place)
            return [t.cpu() for t in made], layouts, state

    assert_identical(draw(), draw(fast_path=False))


@pytest.mark.parametrize("in_place", [False, True])
def test_dropout_keeps_a_byte_an_element_and_compiles_once(place, in_place):
    x, saved = torch.ones(300, device=place, requires_grad=True), []

    def step(p):
        y = F.dropout(x * 2, p, inplace=in_place)
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)

    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        step(0.5)
    assert [t.dtype for t in saved if t.dim()] == [torch.bool]
    step(0.5)
    eb.reset_stats()
    step(0.3), step(0.1)
    assert (eb.stats().compiles, eb.stats().cache_hits) == (0, eb.stats().launches)


def test_common_draws_take_no_python(place):
    def draw():
        x = torch.randn(3, 4, device=place)
        F.dropout(x, 0.1), F.dropout(x.half(), 0.1), torch.rand_like(x), x.bernoulli_(0.9)
        torch.randint(7, (3,), device=place)

    draw(), draw()
    assert cpp.module is None or python_calls(draw) == 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_replays_dropout(place, reentrant):
    x = torch.ones(200, device=place, requires_grad=True)
    y = checkpoint(lambda x: F.dropout(x) * x, x, use_reentrant=reentrant)
    sample(place)
    state = torch.cuda.get_rng_state(place)
    y.sum().backward()
    assert torch.equal(x.grad, 2 * y) and torch.equal(torch.cuda.get_rng_state(place), state)


def test_replicas_and_loaders_follow_the_seed():
    def run():
        torch.manual_seed(0)
        net = nn.DataParallel(nn.Dropout().cuda())
        batches = DataLoader(torch.rand(8, 50), batch_size=4, shuffle=True, num_workers=1)
        return [net(batch.cuda()).tolist() for batch in batches]

    assert run() == run()


@pytest.mark.long
def test_a_trainer_resumes_with_the_same_dropout(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    transformers = pytest.importorskip("transformers")

    class Net(nn.Linear):
        def forward(self, x):
            return {"loss": F.dropout(super().forward(x)).square().mean()}

    def train(resumed):
        torch.manual_seed(0)
        settings = transformers.TrainingArguments(
            tmp_path, max_steps=4, save_steps=2, learning_rate=0.1, report_to=[]
        )
        settings._n_gpu = 1  # it saves the state of the current device alone
        net, data = Net(6, 6), [{"x": x} for x in torch.randn(64, 6)]
        transformers.Trainer(net, settings, train_dataset=data).train(resumed)
        return net.weight.device.type, net.weight.tolist()

    assert train(None) == train(str(tmp_path / "checkpoint-2"))
    assert "cuda" in torch.load(tmp_path / "checkpoint-2/rng_state.pth", weights_only=False)

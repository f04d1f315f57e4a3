"""What ``torch.cuda`` and ``torch.iree`` both do. See `named_devices`."""

import copy
import io
import threading

import pytest
import torch
from torch import nn

import eagerbackend as eb
from eagerbackend._interop import device_type
from eagerbackend._runtime import queue
from tests.api.named_devices import NAMES, TYPE, assert_on, place, register  # noqa: F401
from tests.support import assert_identical, assert_same


@pytest.fixture
def api():
    yield register()
    queue.pending.runs_discarded = False


def test_names_and_properties(place, api):
    device, properties = (
        eb.parallel.get_device(NAMES[place.index]),
        api.get_device_properties(place),
    )
    assert api.is_available() and torch.get_device_module() is api
    assert api.get_device_name(place.index) == properties.name == device.name
    assert api.get_device_capability(str(place)) == (properties.major, properties.minor) < (7, 0)
    free, total = api.mem_get_info(place)
    assert 0 < free <= total == properties.total_memory
    with pytest.raises(eb.DeviceError, match=f"{TYPE}:99"):
        api.get_device_name(99)
    with pytest.raises(ValueError, match="but got: cpu"):
        api.set_device("cpu")


def test_each_thread_has_its_current_device(place, api):
    elsewhere = []
    thread = threading.Thread(target=lambda: elsewhere.append(torch.ones(1, device=TYPE)))
    with api.device(place):
        assert torch.accelerator.current_device_index() == api.current_device() == place.index
        made = torch.ones(2, device=TYPE), torch.tensor([1], device=TYPE)
        moved = torch.ones(2).to(TYPE), nn.Linear(2, 2).to(TYPE).bias
        thread.start()
        thread.join()
        with api.device(None), api.device(-1), api.device_of(torch.ones(1)):
            assert_on(place, *made, *moved, torch.ones(1, device=TYPE))
    assert_on(torch.device(TYPE, 0), *elsewhere, torch.ones(1).to(TYPE))
    with torch.device(place):
        assert_on(place, nn.Linear(2, 2).weight)


def test_streams(place, api):
    side, default = api.Stream(place), api.current_stream(place)
    assert side != default == api.default_stream(place) and isinstance(side, torch.Stream)
    for block in (api.stream(side), side):
        side.wait_stream(default)
        with block, api.stream(None):
            assert api.current_stream() == torch.accelerator.current_stream() == side
            y = torch.ones(2, device=TYPE) * 2
        assert api.current_device() == 0 and api.current_stream(place) == default
        default.wait_event(done := side.record_event())
        y.record_stream(default)
        assert done.query() and eb.explain(y).startswith("Nothing is pending")
        assert_on(place, y)


@pytest.mark.parametrize("kind", ["own", "torch's"])
def test_events_time_work_whose_results_are_discarded(place, api, kind):
    make, x = api.Event if kind == "own" else torch.Event, torch.ones(16, 16, device=place)
    start, end = make(enable_timing=True), make(enable_timing=True)
    with pytest.raises(ValueError, match="must be recorded"):
        start.elapsed_time(end)
    start.record()
    eb.reset_stats()
    for _ in range(20):
        (x @ x).relu_()
    end.record()
    assert eb.stats().compiled_ops == 40 and start.elapsed_time(end) > 0
    with pytest.raises(ValueError, match="enable_timing"):
        make().elapsed_time(end)


def test_memory_figures(place, api):
    api.reset_peak_memory_stats(place)
    before = api.memory_allocated(device=place)
    held = [torch.ones(1 << 20, device=place) + 1, torch.empty(1 << 20, device=place)]
    held.append(torch.ones(1000).to(place))
    now = torch.accelerator.memory_allocated(place)
    assert api.memory_reserved(place) >= now >= before + sum(t.nbytes for t in held)
    assert f"{now:,}" in api.memory_summary(place)
    del held
    api.empty_cache()
    assert api.memory_allocated(place) <= before < now <= api.max_memory_allocated(place)
    api.reset_peak_memory_stats(place)
    assert api.memory_stats(place)["allocated_bytes.all.peak"] <= before


@pytest.mark.parametrize("make", [torch.empty, torch.zeros, torch.randn])
def test_running_out_of_memory(place, api, make):
    message = "CUDA out of memory. " if TYPE == "cuda" else "is out of memory"
    with pytest.raises(api.OutOfMemoryError, match=message):
        make(1 << 40, device=place)
    room, held = api.memory_allocated(place) + (10 << 20), []
    api.set_per_process_memory_fraction(room / api.mem_get_info(place)[1], place)
    try:
        with pytest.raises(api.OutOfMemoryError, match=message):
            for _ in range(3):
                held.append(make(1 << 20, device=place))
        assert len(held) == 2 and api.memory_stats(place)["num_ooms"] >= 2
    finally:
        api.set_per_process_memory_fraction(1.0, place)
    assert api.get_per_process_memory_fraction(place) == 1


def test_pinned_memory(api):
    x = torch.arange(3.0)
    assert x.pin_memory().to(TYPE, non_blocking=True).tolist() == [0, 1, 2]
    if device_type.library is not None:
        assert x.pin_memory()[1:].is_pinned() and torch.empty(2, pin_memory=True).is_pinned()
        assert not x.is_pinned() and not x.to(TYPE).is_pinned()


def test_storages(place):
    def program(device):
        x = torch.arange(4, dtype=torch.uint8, device=device) + 1
        storage = x.untyped_storage()
        copies = storage.clone(), copy.deepcopy(storage), storage.cpu().to(device=x.device)
        made = torch.UntypedStorage([9, 8, 7, 6], device=device)
        assert {one.device for one in (*copies, made, storage.new())} == {x.device}
        seen = [one.tolist() for one in copies], (x * 2).tolist()
        storage.copy_(made)
        seen += ((x * 2).tolist(),)
        storage.resize_(0), storage.resize_(4).fill_(3)
        return (
            seen,
            (x * 2).tolist(),
            torch.empty(0, dtype=x.dtype, device=device).set_(made).tolist(),
        )

    assert program(place) == program("cpu")


@pytest.mark.parametrize("is_zip", [True, False])
def test_map_location(place, is_zip):
    net, file = nn.Linear(300, 200).to(place), io.BytesIO()
    torch.save(copy.deepcopy(net).state_dict(), file, _use_new_zipfile_serialization=is_zip)
    first = torch.device(TYPE, 0)
    choices = {"cpu": "cpu", str(first): first, lambda one, _: one.to(device=first): first}
    for choice, expected in choices.items():
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=choice, weights_only=is_zip)
        assert {t.device for t in loaded.values()} == {torch.device(expected)}
        assert_identical(loaded, net.state_dict())
    eb.reset_stats()
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location=place, weights_only=is_zip)
    assert not eb.stats().bytes_to_host
    assert_identical(loaded["weight"].add_(1), net.weight + 1)


def test_torchs_data_parallel(place):
    def step(wrap, rows):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2))
        (y := wrap(net)(torch.linspace(-1, 1, 4 * rows).view(rows, 4))).square().sum().backward()
        return [y, *(p.grad for p in net.parameters())]

    for rows in (7, 1):
        actual = step(lambda net: nn.DataParallel(net.to(place), [place.index, 0, 2]), rows)
        assert_on(place, *actual)
        assert_same(actual, step(lambda net: net, rows))
    assert eb.stats().compiled_ops


def test_a_seed_decides_the_draws_of_replicas(api):
    net = nn.DataParallel(nn.Sequential(nn.Linear(8, 8), nn.Dropout()).to(TYPE), [0, 1, 2])

    def draw():
        torch.manual_seed(1)
        return net(torch.ones(6, 8))

    first = draw()
    for _ in range(5):
        assert_identical(draw(), first)


def test_the_profiler_lists_launches(place, capfd):
    x = torch.ones(3, device=place)
    with torch.autograd.profiler.profile(use_device=TYPE) as profile:
        (x * 2).sum().item()
    assert any(event.name.startswith("iree::") for event in profile.function_events)
    assert "Failed" not in capfd.readouterr().err

"""Scripts written for torch_mlir.eager_mode and SHARK in 2022."""

import threading

import pytest
import torch

import eagerbackend as eb
from eagerbackend import compat


def test_the_tensor_lands_on_the_assigned_device(monkeypatch):
    chosen = compat.EagerModeIREELinalgOnTensorsBackend("cpu:1")
    monkeypatch.setattr(compat.torch_mlir_tensor, "backend", chosen)
    t = compat.TorchMLIRTensor(torch.ones(10, 10) * 3)
    assert isinstance(t + t, compat.TorchMLIRTensor)
    assert str(eb.device_of(t)) == "cpu:1"
    assert (t * t).elem.to_host().tolist() == [[9] * 10] * 10
    assert compat.TorchMLIRTensor(torch.ones(2), requires_grad=True).requires_grad
    assert eb.stats().compiled_ops == 1


@pytest.mark.parametrize("name", ["cpu", "refbackend"])
def test_the_mode_is_on_while_it_lives(name):
    mode = compat.AMDSharkEagerMode(name)
    y = torch.ones((10, 10), device="cpu") * 2
    assert (y.elem.device.type, y.elem.to_host().sum()) == (name, 200)
    del mode
    assert eb.get_backend() is None
    assert type(torch.ones(1) + 1) is torch.Tensor
    assert eb.stats().launches == 1


def test_rebinding_leaves_the_second_mode_on():
    def scope():
        mode = compat.SharkEagerMode("cpu:1")
        mode = compat.SharkEagerMode("cpu:2")  # noqa: F841
        return str(eb.device_of(torch.ones(1)))

    eb.set_backend("cpu:3")
    assert scope() == "cpu:2"
    assert str(eb.get_backend()) == "cpu:3"


def test_a_mode_may_die_on_another_thread():
    modes = [compat.SharkEagerMode("cpu")]
    thread = threading.Thread(target=modes.clear)
    thread.start()
    thread.join()
    assert type(torch.ones(1)) is torch.Tensor


def test_an_unknown_device_switches_nothing_on():
    with pytest.raises(eb.DeviceError):
        compat.SharkEagerMode("tpu")
    assert eb.get_backend() is None

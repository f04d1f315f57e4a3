"""What the user is told about compiles."""

import logging
import sys
import threading
from collections import Counter
from concurrent.futures import Future

import pytest
import torch

import eagerbackend as eb
from eagerbackend._compiler import notices


def test_each_compile_is_logged_with_its_cause(tmp_path, caplog):
    x = eb.Tensor(torch.ones(6))
    with eb.configure(cache_dir=tmp_path), caplog.at_level(logging.INFO, "eagerbackend"):
        for operand in (x, x[::2], eb.Tensor(torch.ones(6).double())):
            eb.synchronize(operand.frac().ceil().neg())
    causes = [message.split(": ")[1] for message in caplog.messages]
    assert causes == [
        "these ops are new",
        "new strides or broadcasting",
        "new dtypes or number of tensors",
    ]


def test_a_loop_that_keeps_compiling_warns_once(tmp_path, monkeypatch):
    for name, value in {"_TOO_MANY": 3, "_warned": False, "_compiles_at": Counter()}.items():
        monkeypatch.setattr(notices, name, value)
    x = eb.Tensor(torch.ones(6))
    with eb.configure(cache_dir=tmp_path), pytest.warns(RuntimeWarning, match="3 times") as caught:
        for count in range(2, 7):
            eb.synchronize(sum(x.frac() * 2 for _ in range(count)))
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("terminal", [True, False])
def test_only_a_terminal_sees_progress(terminal, capsys, monkeypatch):
    monkeypatch.setattr(notices, "PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    binary = Future()
    threading.Timer(0.5, binary.set_result, [b""]).start()
    notices.wait([binary])
    assert ("0 of 1 kernels" in capsys.readouterr().err) == terminal

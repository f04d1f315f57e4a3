"""Computes gradients before anything is updated from them, so that a step which runs out of memory
raises while the weights and the optimizer's state are as they were."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from eagerbackend._core import nn_internals, torch_internals
from eagerbackend._core.wrapping import Function
from eagerbackend._frontend.tensor import Tensor
from eagerbackend._runtime import queue
from eagerbackend._runtime import storage as storages
from eagerbackend._runtime.flush import run_own


class _Thread(threading.local):
    has_gradients = False  # from a `backward` since the last step
    states = 0  # that the optimizer had before its step


_thread = _Thread()


def install() -> None:
    nn_internals.wrap_backward_engine(_computing_gradients)
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _computing_gradients(run: Function, /, roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    if not kwargs.get("accumulate_grad") or torch_internals.is_tracing():
        return run(roots, *args, **kwargs)
    try:
        result = run(roots, *args, **kwargs)
        run_own("gradients")
    except RuntimeError:
        with contextlib.suppress(RuntimeError):
            run_own("gradients")
        _drop_lost_gradients(roots)
        raise
    _thread.has_gradients = True
    return result


def _before_step(optimizer: torch.optim.Optimizer, *given: Any) -> None:
    """For gradients that `backward` did not make. What was done to its own can still fuse."""
    if not torch.compiler.is_compiling():
        _thread.states = len(optimizer.state)
        had_gradients, _thread.has_gradients = _thread.has_gradients, False
        if not had_gradients:
            run_own("gradients")


def _after_step(optimizer: torch.optim.Optimizer, *given: Any) -> None:
    """New state gets its memory before a later batch can take that."""
    if not torch.compiler.is_compiling():
        queue.join_own()  # or each parameter's update would be a program of its own
        if len(optimizer.state) != _thread.states:
            run_own("new optimizer state")


def _drop_lost_gradients(roots: Sequence[Any]) -> None:
    """Natively they would not have been set, and a later step may add to them. The failure has
    been reported, so those that only missed an addition have their old values back."""
    for leaf in _leaves(roots):
        cell = storages.cell_of(leaf.grad) if isinstance(leaf.grad, Tensor) else None
        if cell is not None and cell.error is not None:
            leaf.grad = None


def _leaves(roots: Sequence[Any]) -> Iterator[torch.Tensor]:
    nodes = [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]
    seen = set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
            if isinstance(leaf := getattr(node, "variable", None), torch.Tensor):
                yield leaf

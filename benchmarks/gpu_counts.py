"""What a Llama asks of a GPU, counted from its launches. No GPU runs them, and nothing is timed.

A launch moves each element that it touches once. Its arithmetic is two operations for each term of
a contraction, and one for each other value that it computes.
"""

import math
from collections import Counter
from unittest import mock

import torch
import torch.nn.functional as F

import eagerbackend as eb
from benchmarks.idle_gpu import IdleDevice
from benchmarks.llama import Llama
from benchmarks.models import descend
from eagerbackend._core import timeline
from eagerbackend._core.dtypes import ITEMSIZE
from eagerbackend._core.kernel import SCHEDULE_WORDS, Geometry

VOCABULARY, WIDTH, LAYERS, LENGTH = 8192, 1024, 4, 2048
TARGETS = {"cuda": torch.bfloat16, "rdna3": torch.float16, "vulkan": torch.float16}
_LEAVES = "load", "index", "scalar", "const"
_PRODUCTS = {("attention", "queries"): 2, ("attention_backward", "queries"): 3}
_PRODUCTS["attention_backward", "keys"] = 4


def _spans(kernel, geometry):
    """For each node, the dimensions along which it changes. A bounded loop makes about one turn."""
    reduced, spans = {dim for dim, flag in enumerate(kernel.reduced) if flag}, []
    for node in kernel.nodes:
        dims = set().union(*(spans[arg] for arg in node.args))
        if node.op in ("load", "index"):
            dims |= {dim for dim, stride in enumerate(geometry.strides[node.attr]) if stride}
        is_total = node.op == "reduce" or node is kernel.contraction
        spans.append(dims - reduced if is_total or kernel.first("bounded") else dims)
    return spans


def count_of(kernel, geometry):
    spans, sizes = _spans(kernel, geometry), geometry.sizes

    def points(dims):
        return math.prod(sizes[dim] for dim in dims)

    def nbytes(access, moved_along=None):
        steps = [*zip(sizes, geometry.strides[access], strict=True)]
        dims = {dim for dim, (_, stride) in enumerate(steps) if stride}
        reach = 1 + sum((size - 1) * abs(stride) for size, stride in steps)  # windows overlap
        count = min(points(dims), reach) if moved_along is None else points(dims | moved_along)
        return count * ITEMSIZE[kernel.buffers[kernel.accesses[access].buffer]]

    found = Counter(launches=1)
    for node, dims in zip(kernel.nodes, spans, strict=True):
        if node.op == "load":
            found["bytes"] += nbytes(node.attr, dims if node.args else None)
        elif node is kernel.contraction:
            work = 2 * math.prod(sizes) * _PRODUCTS.get((node.op, node.attr.form), 1)
            work //= 1 + getattr(node.attr, "is_causal", False)
            found.update({"arithmetic": work, "on units": work * bool(kernel.matrix_form)})
        elif node.op not in _LEAVES:
            found["arithmetic"] += points(spans[node.args[0]] if node.op == "reduce" else dims)
    for store in kernel.stores:
        written = nbytes(store.access, None if store.shift is None else spans[store.shift])
        found["bytes"] += written * geometry.parts * (1 + bool(store.accumulate))
    return found


def counted(step):
    """Of the third step, when an optimizer has its state."""
    total = Counter()

    def ends(span):
        if span.launch:
            _, kernel, block = span.launch
            total.update(count_of(kernel, Geometry.from_words(kernel, block[SCHEDULE_WORDS:])))

    for _ in range(2):
        step(), eb.synchronize()
    timeline.listeners.append(listener := mock.Mock(spec=timeline.Listener, ends=ends))
    try:
        step(), eb.synchronize()
    finally:
        timeline.listeners.remove(listener)
    return dict(total)


def training(model, place):
    tokens, following = place(torch.randint(VOCABULARY, (2, LENGTH)))
    optimizer = torch.optim.AdamW(model.parameters())
    return lambda: descend(
        F.cross_entropy(model(tokens[None]).float(), following), model, optimizer
    )


def decoding(batch):
    def build(model, place):
        tokens, caches = place(torch.randint(VOCABULARY, (batch, 1))), model.new_caches(batch)
        return torch.no_grad()(lambda: model.next_tokens(tokens, caches, LENGTH - 1).tolist())

    return build


WORK = {"Training step": training, "Decoding, 1 row": decoding(1), "Decoding, 8 rows": decoding(8)}


def run():
    results = {name: {} for name in WORK}
    for target, dtype in TARGETS.items():
        device = IdleDevice(target, {})
        model = eb.to(Llama(VOCABULARY, WIDTH, LAYERS, LENGTH).to(dtype), device)
        for name, build in WORK.items():
            with eb.backend(device), eb.configure(strict=True, defer_checks=True):
                step = build(model, lambda x, device=device: eb.to(x, device))
                results[name][f"`{target}`, {str(dtype)[6:]}"] = counted(step)
    return results

"""Turns the values that an op's rule computes into steps."""

import math
from collections.abc import Iterable, Sequence

from eagerbackend._core.contraction import Convolution, Product
from eagerbackend._core.dtypes import FLOATS, HALVES, ITEMSIZE
from eagerbackend._core.errors import NoKernel
from eagerbackend._core.kernel import GPU_BUSY_THREADS, GPU_WORKGROUP, NO_BUFFER, Accumulation, Node
from eagerbackend._core.target import Target
from eagerbackend._ir.step import IndexMap, NodeList, Step, Write, contiguous_strides
from eagerbackend._ir.value import Number, Shape, Value, broadcast_map, broadcast_shapes, constant

# Lavapipe silently ends a shader's loops after 65,535 passes, and real GPUs have watchdogs.
GPU_SERIAL_LIMIT = 4096
GPU_HIGHEST_DEGREE = 512  # of a polynomial, whose recurrence is a loop
# A GPU counts the points of a reduction in 32 bits, and its last stride goes past their end.
GPU_MOST_REDUCED = 1 << 30
_FIRST_TEMPORARY = NO_BUFFER - 1


def memory(operand: int, dtype: str, shape: Sequence[int], strides: Sequence[int]) -> Value:
    return Value("load", dtype, tuple(shape), attr=IndexMap(operand, dtype, 0, tuple(strides)))


def argument(slot: int, dtype: str) -> Value:
    """A Python number that arrives with each call. It must be cast before use."""
    return Value("argument", dtype, (), attr=slot)


class Trace:
    """The steps of one op. Its tensors are operands 0, 1, ...; temporaries count down from -2."""

    def __init__(self, target: Target, *, is_wide: bool = False) -> None:
        self.target = target
        self.index_dtype = "i32" if target.is_gpu and not is_wide else "i64"
        self.steps: list[Step] = []
        self.temporaries: dict[int, int] = {}
        self.sizes: list[Number] = []
        # As in a `Recipe`.
        self.weights: list[int] = []
        self.prepared: dict[int, int] = {}
        self.channels_last: set[int] = set()

    def number(self, value: Number, dtype: str) -> Value:
        """A number that follows from shapes or integer arguments, passed at launch."""
        self.sizes.append(value)
        kind = "f64" if isinstance(value, float) else "i64"
        return argument(-len(self.sizes), kind).to(dtype)

    def positions(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Value:
        """``offset + sum(coordinate * stride)`` at each point."""
        access = IndexMap(NO_BUFFER, self.index_dtype, offset, tuple(strides))
        return Value("index", self.index_dtype, tuple(shape), attr=access)

    def coordinate(self, shape: Sequence[int], dim: int) -> Value:
        return self.positions(shape, [int(d == dim % len(shape)) for d in range(len(shape))])

    def temporary(self, dtype: str, shape: Sequence[int], order: Sequence[int] = ()) -> Value:
        """Its dimensions lie in memory in this `order`, outermost first."""
        if order:
            dense = self.temporary(dtype, [shape[dim] for dim in order])
            return dense.permute(*map(order.index, range(len(shape))))
        operand = _FIRST_TEMPORARY - len(self.temporaries)
        self.temporaries[operand] = math.prod(shape) * ITEMSIZE[dtype]
        return memory(operand, dtype, shape, contiguous_strides(shape))

    def materialize(self, value: Value, order: Sequence[int] = ()) -> Value:
        stored = self.temporary(value.dtype, value.shape, order)
        self.write(stored, value)
        return stored

    def write(self, out: Value, value: Value) -> None:
        if 0 not in out.shape:
            step = _step(out.shape, (), [(out, value.to(out.dtype).expand(out.shape))])
            self.steps.append(step.reordered(step.writes[0].index_map.memory_order))

    def write_together(self, writes: Sequence[tuple[Value, Value]]) -> None:
        """`write` for places of one shape, in one step, so that their values share their work."""
        if 0 not in (shape := writes[0][0].shape):
            step = _step(shape, (), writes)
            self.steps.append(step.reordered(step.writes[0].index_map.memory_order))

    def scatter(
        self,
        out: Value,
        shift: Value,
        value: Value,
        serial: Sequence[int],
        *,
        accumulate: Accumulation,
    ) -> None:
        """Write to `out` moved by `shift`. Points along the `serial` dimensions may collide, so
        one thread takes them in order."""
        if 0 in out.shape:
            return
        if self.target.is_host or math.prod(out.shape[dim] for dim in serial) <= GPU_SERIAL_LIMIT:
            step = _step(out.shape, serial, [(out, value)], shift, accumulate)
            self.steps.append(step.reordered(range(out.rank)))
            return
        dim = next(dim for dim in serial if out.shape[dim] > 1)
        halves = (x.expand(out.shape).halves(dim) for x in (out, shift, value))
        for a, b, c in zip(*halves, strict=True):
            self.scatter(a, b, c, serial, accumulate=accumulate)

    def reduce(
        self,
        kind: str,
        value: Value,
        dims: Sequence[int],
        serial: int = 0,
        order: Sequence[int] = (),
    ) -> Value:
        """The sum, prod, max or min over `dims`, which keep size 1. A GPU thread takes up to
        `serial` points, if that is given. The `order` of the loops is by default that of memory."""
        return self.reduce_together(kind, [value], dims, serial, order)[0]

    def reduce_together(
        self,
        kind: str,
        values: Sequence[Value],
        dims: Sequence[int],
        serial: int = 0,
        order: Sequence[int] = (),
    ) -> list[Value]:
        """`reduce` for several values of one shape and dtype, in one pass."""
        shape, dtype = values[0].shape, values[0].dtype
        assert dtype not in HALVES and dtype not in ("u8", "bool")
        kept = tuple(1 if dim in dims else size for dim, size in enumerate(shape))
        count = math.prod(shape[dim] for dim in dims)
        if count == 0 and kind in ("max", "min"):
            raise NoKernel("it reduces no elements")
        if count == 0 or 0 in kept:
            return [constant(int(kind == "prod"), dtype).expand(kept)] * len(values)
        if count == 1:
            return [x + 0 if kind == "sum" and dtype in FLOATS else x for x in values]
        if self.target.is_gpu and count > GPU_MOST_REDUCED:
            return [self._reduce_by_halves(kind, x, dims, kept) for x in values]
        totals = [Value("reduce", dtype, shape, (x,), kind) for x in values]
        draft = _draft(totals, dims)
        order = list(order) or _reading_order(draft, self.target)
        parts = 1 if count <= serial else self._parts(draft.reordered(order))
        return self._stored(totals, dims, kept, order, parts, kind)

    def scan(self, kind: str, value: Value, dim: int) -> Value:
        """On a CPU, the running sum, prod, max, min or logsum along `dim`."""
        if value.shape[dim] == 1:
            return value + 0 if kind == "sum" and value.dtype in FLOATS else value
        running = Value("scan", value.dtype, value.shape, (value,), kind)
        order = _reading_order(_draft([running], [dim]), self.target)
        return self._stored([running], [dim], value.shape, order)[0]

    def product(
        self,
        operands: Sequence[Value],
        dims: list[int],
        order: list[int],
        product: Product | Convolution,
        parts: int = 1,
    ) -> Value:
        """The sum over `dims`, which keep size 1, of the product of the first two `operands`. They
        are as the `product` needs them. The result is laid out in the `order` of the other
        dimensions."""
        shape, work = broadcast_shapes(*(x.shape for x in operands)), operands[0].promoted().dtype
        kept = tuple(1 if dim in dims else size for dim, size in enumerate(shape))
        total = Value("product", work, shape, tuple(operands), product)
        return self._stored([total], dims, kept, order + dims, parts)[0]

    def whole_kernel(
        self, node: Value, reduced: Sequence[int], outs: Sequence[Value], parts: int = 1
    ) -> None:
        """A step that is neither fused nor reordered: `node` computes all the `outs`."""
        step = _step(node.shape, reduced, [(out, node) for out in outs])
        self.steps.append(step._replace(parts=parts))

    def _reduce_by_halves(self, kind: str, value: Value, dims: Sequence[int], kept: Shape) -> Value:
        dim = max(dims, key=value.shape.__getitem__)
        both = self.temporary(value.dtype, (2, *kept))
        for i, piece in enumerate(value.halves(dim)):
            self.write(both.narrow(0, i, 1), self.reduce(kind, piece, dims))
        return self.reduce(kind, both, [0]).squeeze([0])

    def _stored(
        self,
        values: Sequence[Value],
        dims: Sequence[int],
        kept: Shape,
        order: list[int],
        parts: int = 1,
        kind: str = "sum",
    ) -> list[Value]:
        """Compute `values`, which run over `dims`, in one step. Its parts are joined by `kind`."""
        layout = [0, *(1 + dim for dim in order)]
        stored = [self.temporary(x.dtype, (parts, *kept), layout) for x in values]
        firsts = (x.narrow(0, 0, 1).squeeze([0]) for x in stored)
        step = _step(values[0].shape, dims, zip(firsts, values, strict=True))
        self.steps.append(step._replace(parts=parts).reordered(order))
        totals = self.reduce_together(kind, stored, [0]) if parts > 1 else stored
        return [total.squeeze([0]) for total in totals]

    def _parts(self, step: Step) -> int:
        """Into how many shares to cut a reduction, for parallelism and for locality."""
        reduced = [n for n, flag in zip(step.sizes, step.reduced, strict=True) if flag]
        count, points = math.prod(reduced), math.prod(step.sizes)
        rows = points // count
        if self.target.is_gpu:
            # A workgroup takes a part of a row along memory, or else of several rows.
            each = -(-count // (GPU_WORKGROUP if step.reduced[-1] else 16))
            busy = min(each // 16, GPU_BUSY_THREADS * 4 * each // points) if each > 64 else 1
            return max(-(-each // (GPU_SERIAL_LIMIT // 4)), busy)
        if points < 1 << 17:
            return 1
        if step.reduced[-1]:
            return min(reduced[0], 32) if rows < 8 else 1
        # A column sum streams well through a few dozen rows at a time, and no more.
        return max(reduced[0] // max(32 * reduced[0] // count, 4096 // step.sizes[-1], 1), 1)


def _step(
    shape: Shape,
    reduced: Sequence[int],
    results: Iterable[tuple[Value, Value]],
    shift: Value | None = None,
    accumulate: Accumulation = False,
) -> Step:
    """Each of the `results` is a place in memory and the value to write there."""
    nodes, done = NodeList(), dict[Value, int]()

    def add(value: Value) -> int:
        if value not in done:
            attr = broadcast_map(value, shape) if isinstance(value.attr, IndexMap) else value.attr
            done[value] = nodes.add(Node(value.op, value.dtype, tuple(map(add, value.args)), attr))
        return done[value]

    writes = [
        Write(broadcast_map(out, shape), add(x), None if shift is None else add(shift), accumulate)
        for out, x in results
    ]
    flags = tuple(dim in reduced for dim in range(len(shape)))
    return Step(shape, flags, 1, *nodes.finish(writes))


def _draft(values: Sequence[Value], dims: Sequence[int]) -> Step:
    """A step that writes nowhere yet, since the layout of its results follows from its reads."""
    return _step(values[0].shape, dims, [(memory(0, x.dtype, (), ()), x) for x in values])


def _reading_order(step: Step, target: Target) -> list[int]:
    """The memory order of the first operand that is not broadcast, if there is one. Otherwise a
    GPU's neighbouring threads follow the largest, such as the matrix beside a few vectors."""
    for load in step.loads():
        if all(stride or size == 1 for size, stride in zip(step.sizes, load.strides, strict=True)):
            return load.memory_order
    order = list(range(len(step.sizes)))
    spans = [[d for d in load.memory_order if load.strides[d]] for load in step.loads()]
    if target.is_gpu and any(spans):
        largest = max(filter(None, spans), key=lambda dims: math.prod(step.sizes[d] for d in dims))
        order.sort(key=lambda dim: dim == largest[-1])
    return order

"""What the CPU and GPU loop nests share: placing each node in the outermost loop it can live in."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field, replace

from eagerbackend._codegen.builder import Builder, Reg, mlir_type
from eagerbackend._codegen.mathlib import ROUTINES
from eagerbackend._codegen.mathlib.floats import exact_sum, is_finite
from eagerbackend._core.kernel import (
    DYNAMIC,
    SCHEDULE_WORDS,
    Kernel,
    Node,
    Store,
    cost_of,
    identity_of,
    kind_of,
)

# Nodes that have no aten op in torch-mlir, and the MLIR ops they stand for.
_DIRECT = {
    "fma": "math.fma", "fmod": "arith.remf", "erfc": "math.erfc", "exp2": "math.exp2",
    "bitcast": "arith.bitcast",
}  # fmt: skip


@dataclass
class Point:
    """A place in the loop nest: the coordinates fixed so far, and the nodes computed there."""

    coordinates: dict[int, Reg] = field(default_factory=dict)
    values: dict[int, Reg] = field(default_factory=dict)
    lanes_left: Reg | None = None

    def inside(self, coordinates: dict[int, Reg]) -> "Point":
        return replace(self, coordinates=self.coordinates | coordinates, values=dict(self.values))


Visit = Callable[[Point, list[Reg]], Sequence[Reg]]


class LoopNest(ABC):
    """Writes the body of one kernel. `kernel` has been through `linalg.scalarize`."""

    integer: str
    lanes: int
    base_type = "i64"
    compensates = False  # whether float32 sums also add up their rounding errors

    def __init__(self, kernel: Kernel, code: Builder) -> None:
        self.kernel = kernel
        self.code = code
        self.reduced = [dim for dim, flag in enumerate(kernel.reduced) if flag]
        self.kept = [dim for dim, flag in enumerate(kernel.reduced) if not flag]
        self.dims: list[frozenset[int]] = []
        self.phases: list[int] = []
        for node in kernel.nodes:
            self._classify(node)

    def _classify(self, node: Node) -> None:
        dims = frozenset[int]().union(*(self.dims[arg] for arg in node.args))
        if node.op in ("load", "index"):
            dims |= self._access_dims(node.attr)
        spanned = {"reduce": self.kept, "scan": self.kept + self.reduced}
        self.dims.append(frozenset(spanned.get(node.op, dims)))
        earlier = max((self.phases[arg] for arg in node.args), default=0)
        self.phases.append(earlier + (node.op == "reduce"))

    def _access_dims(self, access: int) -> frozenset[int]:
        return frozenset(d for d, kind in enumerate(self.kernel.accesses[access].strides) if kind)

    def read_parameters(self) -> None:
        slots = itertools.count()

        def word(element: str = self.integer) -> Reg:
            return self.parameter(next(slots), element)

        self.schedule = [word() for _ in range(SCHEDULE_WORDS)]
        self.parts = word()
        self.sizes = [word() for _ in self.kernel.reduced]
        self.offsets, self.strides = [], []
        for access in self.kernel.accesses:
            self.offsets.append(word())
            self.strides.append([word() if k == DYNAMIC else k for k in access.strides])
        self.bases = [word(self.base_type) for _ in self.kernel.buffers]
        self.scalars = [word(mlir_type(dtype)) for dtype in self.kernel.scalars]

    @abstractmethod
    def parameter(self, slot: int, element: str) -> Reg: ...

    @abstractmethod
    def load_all(self, nodes: list[int], point: Point) -> list[Reg]:
        """The values of load and index nodes."""

    @abstractmethod
    def store_all(self, stores: Sequence[Store], point: Point, shift: Reg | None) -> None: ...

    @abstractmethod
    def over_reduced(self, point: Point, visit: Visit, carried: list[Reg]) -> list[Reg]:
        """Call `visit` inside loops over this part's share of the reduced dimensions."""

    def masked(self, value: Reg, identity: Reg, point: Point) -> Reg:
        return value

    def across_lanes(self, kind: str, value: Reg) -> Reg:
        return value

    def dtype_of(self, access: int) -> str:
        return self.kernel.buffers[self.kernel.accesses[access].buffer]

    def position(self, access: int, point: Point) -> Reg:
        position = self.offsets[access]
        for dim in sorted(self._access_dims(access)):
            position = position + point.coordinates[dim] * self.strides[access][dim]
        return position

    def unravel(self, flat: Reg, dims: Sequence[int]) -> dict[int, Reg]:
        coordinates = {}
        for dim in reversed(dims[1:]):
            coordinates[dim], flat = flat % self.sizes[dim], flat // self.sizes[dim]
        return coordinates | dict.fromkeys(dims[:1], flat)

    def count(self, dims: Iterable[int]) -> Reg:
        return math.prod((self.sizes[dim] for dim in dims), start=self.parts.like(1))

    def compute_row(self, point: Point, part: Reg) -> None:
        """All the work for one point of the kept dimensions."""
        nodes, stores = self.kernel.nodes, self.kernel.stores
        inner = [s for s in stores if self._is_per_element(s)]
        outer = [s for s in stores if s not in inner]
        last = max(self.phases)
        # Element stores come last, since earlier passes may read what they overwrite.
        store_phase = max([last - 1, *(self.phases[n] for n in _roots(inner))])
        for phase in range(max(last, store_phase + 1 if inner else 0)):
            due = [
                i for i, n in enumerate(nodes) if n.op == "reduce" and self.phases[i] == phase + 1
            ]
            early = self._early_stores(due, inner) if phase < store_phase else []
            inner = [store for store in inner if store not in early]
            if phase == store_phase - 1:
                early += self._parking(due, inner, early)
            self._sweep(point, due, inner if phase == store_phase else early)
            self._reload_from(early)
        self.finish_row(outer, point, part)

    def finish_row(self, stores: list[Store], point: Point, part: Reg) -> None:
        self.evaluate(_roots(stores), point)
        self.store_all(stores, point, part * self.count(self.kept) if self.kernel.split else None)

    def _is_only_written(self, store: Store) -> bool:
        accesses = self.kernel.accesses
        read = (accesses[node.attr].buffer for node in self.kernel.nodes if node.op == "load")
        return store.shift is None and accesses[store.access].buffer not in read

    def _costly(self, nodes: Iterable[int]) -> list[int]:
        """Those that are slow, and are computed for each element of a row."""
        slow = (i for i in nodes if cost_of(self.kernel.nodes[i]) >= 20)
        return [i for i in slow if self.dims[i] & set(self.reduced)]

    def _early_stores(self, reductions: list[int], stores: list[Store]) -> list[Store]:
        """Costly results that this pass computes anyway. Later ones read them back."""
        now = self._needed([self.kernel.nodes[i].args[0] for i in reductions], {})
        ready = [s for s in stores if s.value in now and self._costly(self._needed([s.value], {}))]
        return [s for s in ready if self._is_only_written(s) and not s.accumulate]

    def _parking(
        self, reductions: list[int], stores: list[Store], early: list[Store]
    ) -> list[Store]:
        """Keep a costly value, such as softmax's exponential, in the output until the next pass."""
        nodes, kept = self.kernel.nodes, {store.value for store in early}
        now = self._needed([nodes[i].args[0] for i in reductions], kept)
        if not (costly := self._costly(now & self._needed(_roots(stores), kept))):
            return []
        alike = (s for s in stores if nodes[s.value].dtype == nodes[max(costly)].dtype)
        return [Store(s.access, max(costly)) for s in alike if self._is_only_written(s)][:1]

    def _reload_from(self, parking: list[Store]) -> None:
        nodes = list(self.kernel.nodes)
        for store in parking:
            nodes[store.value] = Node("load", nodes[store.value].dtype, attr=store.access)
            self.dims[store.value] = self._access_dims(store.access)
        self.kernel = self.kernel._replace(nodes=tuple(nodes))

    def _needed(self, roots: Iterable[int], known: Container[int]) -> set[int]:
        nodes, needed = self.kernel.nodes, {root for root in roots if root not in known}
        for i in reversed(range(len(nodes))):
            if i in needed and nodes[i].op != "reduce":
                needed.update(arg for arg in nodes[i].args if arg not in known)
        return needed

    def _is_per_element(self, store: Store) -> bool:
        spans = not self._access_dims(store.access).isdisjoint(self.reduced)
        return spans or (store.shift is not None and bool(self.reduced))

    def _sweep(self, point: Point, reductions: list[int], stores: list[Store]) -> None:
        nodes = [self.kernel.nodes[i] for i in reductions]
        roots = [node.args[0] for node in nodes] + _roots(stores)
        identities = [self.identity(node, self.lanes) for node in nodes]
        compensated = [
            i
            for i, n in enumerate(nodes)
            if self.compensates and (n.attr, n.dtype) == ("sum", "f32")
        ]

        def visit(inside: Point, carried: list[Reg]) -> list[Reg]:
            self.evaluate(roots, inside)
            self.store_all(stores, inside, None)
            terms = [
                self.masked(inside.values[node.args[0]], unit, inside)
                for node, unit in zip(nodes, identities, strict=True)
            ]
            lost = [
                error + exact_sum(carried[i], terms[i])[1]
                for i, error in zip(compensated, carried[len(nodes) :], strict=True)
            ]
            return [*map(combine, (node.attr for node in nodes), carried, terms), *lost]

        self.evaluate(roots, point)
        totals = self.over_reduced(point, visit, identities + [identities[i] for i in compensated])
        for i, error in zip(compensated, totals[len(nodes) :], strict=True):
            totals[i] = is_finite(error).pick(totals[i] + error, totals[i])
        for position, node, total in zip(reductions, nodes, totals, strict=False):
            point.values[position] = self.across_lanes(node.attr, total)

    def identity(self, node: Node, lanes: int) -> Reg:
        return self.code.const(identity_of(node.attr, node.dtype), node.dtype, lanes)

    def hoist(self, point: Point) -> None:
        self.evaluate(range(len(self.kernel.nodes)), point)

    def evaluate(self, roots: Iterable[int], point: Point) -> None:
        """Compute, of what `roots` need, whatever can be computed at `point`."""
        nodes, values = self.kernel.nodes, point.values
        needed = self._needed(roots, values)
        ready = [i for i in sorted(needed) if self.dims[i] <= point.coordinates.keys()]
        loads = [i for i in ready if nodes[i].op in ("load", "index") and not nodes[i].args]
        values.update(zip(loads, self.load_all(loads, point), strict=True))
        for i in ready:
            node = nodes[i]
            if i in values or node.op == "reduce" or any(a not in values for a in node.args):
                continue
            if node.op == "load":
                (values[i],) = self.load_all([i], point)
            else:
                values[i] = self.compute(i, point)

    def compute(self, position: int, point: Point) -> Reg:
        node = self.kernel.nodes[position]
        args = [point.values[arg] for arg in node.args]
        if node.op == "scalar":
            return self.scalars[node.attr]
        if node.op == "const":
            return self.code.const(_parse_number(node.attr), node.dtype)
        if node.op in ("arith.cmpf", "arith.cmpi"):
            return self.code.compare(node.op, node.attr, *args)
        return self.apply(_DIRECT.get(node.op, node.op), args, node.dtype)

    def apply(self, op: str, args: list[Reg], element: str) -> Reg:
        if op in ROUTINES:
            return ROUTINES[op](*args)
        return self.code.map(op, *args, result=element)


def combine(kind: str, total: Reg, value: Reg) -> Reg:
    if kind in ("sum", "prod"):
        return total + value if kind == "sum" else total * value
    wins = value > total if kind == "max" else value < total
    return (wins | value.ne(value) if value.is_float else wins).pick(value, total)


def accumulated(store: Store, present: Callable[[], Reg], value: Reg) -> Reg:
    return combine(kind_of(store.accumulate), present(), value) if store.accumulate else value


def _roots(stores: Iterable[Store]) -> list[int]:
    return [n for store in stores for n in (store.value, store.shift) if n is not None]


def _parse_number(text: str) -> float:
    if text in ("True", "False"):
        return text == "True"
    return int(text) if text.lstrip("-").isdigit() else float(text)

"""Lets a linear layer's product read its weight from a copy that is kept in panels.

The copy is optional. Until the runtime finds that the weight stays the same, it skips the launch
that packs it, and passes no address. The product then packs block by block, with the same result.
"""

from eagerbackend._core.contraction import WIDEST_PANEL, panel_width
from eagerbackend._core.dtypes import ITEMSIZE
from eagerbackend._core.kernel import Node
from eagerbackend._core.target import Target
from eagerbackend._ir.step import IndexMap, NodeList, Step, copy_step, renumbered
from eagerbackend._schedule.flattening import Flattened


def with_kept_panels(step: Step, flat: Flattened, target: Target) -> list[Step]:
    """The steps that pack, and then `step`, whose products have the copy as a third argument."""
    nodes, packing = NodeList(), list[Step]()
    moved: list[int] = []
    for node in step.nodes:
        own = node._replace(args=tuple(moved[arg] for arg in node.args))
        if node.op == "product" and _can_keep(step, node, flat):
            packing.append(_packing(step, step.nodes[node.args[1]].attr, flat, target))
            start = packing[-1].writes[0].index_map._replace(strides=(0,) * len(step.sizes))
            own = own._replace(args=(*own.args, nodes.add(Node("load", node.dtype, attr=start))))
        moved.append(nodes.add(own))
    if not packing:
        return [step]
    kept, writes = nodes.finish([renumbered(write, moved.__getitem__) for write in step.writes])
    return [*packing, step._replace(nodes=kept, writes=writes)]


def _dimensions(step: Step) -> tuple[int, int]:
    """Of the depth, and of the columns."""
    columns = max(dim for dim, is_reduced in enumerate(step.reduced) if not is_reduced)
    return step.reduced.index(True), columns


def _can_keep(step: Step, product: Node, flat: Flattened) -> bool:
    factors = [step.nodes[arg] for arg in product.args]
    if product.attr.form != "panels" or any(node.op != "load" for node in factors):
        return False
    (x, weight), (depth, columns) = (node.attr for node in factors), _dimensions(step)
    if weight.operand not in flat.weights or weight.operand in flat.fresh or sum(step.reduced) > 1:
        return False
    others = (stride for dim, stride in enumerate(weight.strides) if dim not in (depth, columns))
    is_plain = x.dtype == weight.dtype == product.dtype and x.strides[depth] == 1
    return is_plain and not any(others) and step.sizes[columns] % WIDEST_PANEL == 0


def _packing(step: Step, weight: IndexMap, flat: Flattened, target: Target) -> Step:
    """Over (panel, depth, column of the panel)."""
    dims, width = _dimensions(step), panel_width(target, weight.dtype)
    depth, columns = (step.sizes[dim] for dim in dims)
    down, across = (weight.strides[dim] for dim in dims)
    copy = flat.add_temporary(depth * columns * ITEMSIZE[weight.dtype])
    flat.prepared[copy] = weight.operand
    flat.optional.add(copy)
    return copy_step(
        (columns // width, depth, width),
        weight._replace(strides=(width * across, down, across)),
        IndexMap(copy, weight.dtype, 0, (depth * width, width, 1)),
    )

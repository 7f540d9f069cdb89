"""Remove ops that change nothing.

    x + 0, x - 0, x * 1, x / 1, x ** 1, a Slice of everything, a Pad of nothing, an Expand to the
    same shape, a Cast to the same type, a Concat of one tensor, Identity, and an
    attention mask that allows every key

Constants must be exactly 0 or 1, so an epsilon survives. It does not fire where the constant would
broadcast `x` to a larger shape.
"""

from __future__ import annotations

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import replace
from export_model.graph.composite_ops import ATTENTION
from export_model.graph.ops import VIEWS
from export_model.passes.base import NodePass

# The neutral element, and the positions where it may stand.
_NEUTRAL = {
    "Add": (0, (0, 1)),
    "Mul": (1, (0, 1)),
    "Sub": (0, (1,)),
    "Div": (1, (1,)),
    "Pow": (1, (1,)),
}


class RemoveNoOps(NodePass):
    name = "no-ops"

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) == ATTENTION and _allows_every_key(q.optional(node, 3)):
            node.resize_inputs(3)
            return True
        source, result = _source(node), node.outputs[0]
        if source is None:
            return False
        is_local = source.producer() is not None and source.graph is node.graph
        can_be_renamed = is_local and not source.is_graph_output()
        if node.op_type == "Identity" and result.is_graph_output() and not can_be_renamed:
            return False
        replace(result, source)
        return True


def _source(node: ir.Node) -> ir.Value | None:
    """The input that the node's output equals."""
    kind = q.kind(node)
    if kind in _NEUTRAL:
        neutral, positions = _NEUTRAL[kind]
        for position in positions:
            data, x = q.constant(node.inputs[position]), q.operand(node, 1 - position)
            if data is not None and (data == neutral).all() and _fits_in(data.shape, q.dims(x)):
                return x
        return None
    if not node.inputs or node.inputs[0] is None:
        return None
    x = node.inputs[0]
    unchanged = (
        kind == "Identity"
        or (kind == "Concat" and len(node.inputs) == 1)
        or (kind == "Cast" and x.dtype == q.attr(node, "to"))
        or (kind == "Pad" and set(q.integers(q.optional(node, 1)) or [1]) == {0})
        or (kind == "Expand" and q.same_dims(q.dims(x), q.dims(node.outputs[0])))
        or (kind == "Slice" and _takes_everything(node))
    )
    return x if unchanged else None


def _allows_every_key(mask: ir.Value | None) -> bool:
    mask = mask and q.behind(mask, "Expand", *VIEWS)
    if (test := q.made_by(mask, "GreaterOrEqual")) is not None:
        # transformers writes "no mask" as `positions >= 0` while it is being traced.
        counter = q.made_by(q.behind(q.operand(test, 0), *VIEWS), "Range")
        bounds = [test.inputs[1], counter.inputs[0], counter.inputs[2]] if counter else []
        return [q.scalar(value) for value in bounds] == [0, 0, 1]
    data = q.constant(mask, limit=1 << 16)
    return data is not None and bool(data.all() if data.dtype == bool else not data.any())


def _fits_in(shape: tuple[int, ...], dims: list[q.Dim] | None) -> bool:
    if dims is None or len(shape) > len(dims):
        return not shape
    return all(size in (1, dim) for size, dim in zip(shape[::-1], dims[::-1], strict=False))


def _takes_everything(node: ir.Node) -> bool:
    steps = q.optional(node, 4)
    if steps is not None and set(q.integers(steps) or [0]) != {1}:
        return False
    if q.same_dims(q.dims(q.operand(node, 0)), q.dims(node.outputs[0])):
        return True
    starts, ends = q.integers(q.optional(node, 1)), q.integers(q.optional(node, 2))
    return set(starts or [1]) == {0} and min(ends or [0]) >= 2**62

"""Merge chains of views, and give reshapes constant targets.

    Reshape(x[b,s,64], Concat(b, s, 8, 8))  ->  Reshape(x, [0, 0, 8, 8])
    Unsqueeze(Unsqueeze(x[b,64]))           ->  Reshape(x, [0, 64, 1, 1])
    Reshape(Softmax(Flatten(x)))            ->  Softmax(x), as upgraded old opsets have it

The shape arithmetic then has no user. A target stays computed when more than one of its dynamic
sizes differs from the input's at the same position.
"""

from __future__ import annotations

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.graph.ops import VIEWS
from export_model.passes.base import NodePass

_COUNTING = ("Compress", "NonMaxSuppression", "NonZero", "Unique")


def constant_target(before: list[q.Dim] | None, after: list[q.Dim] | None) -> list[int] | None:
    """A Reshape target in which 0 copies a size and -1 infers one."""
    if after is None or 0 in after:
        return None
    copied = before or []
    target = [
        dim if isinstance(dim, int) else 0 if q.same_dims(copied[axis : axis + 1], [dim]) else -1
        for axis, dim in enumerate(after)
    ]
    return target if target.count(-1) <= 1 else None


class SimplifyReshapes(NodePass):
    name = "reshapes"

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) not in VIEWS or q.stored(node.inputs[0]) is not None:
            return False
        result, chain = node.outputs[0], [q.operand(node, 0)]
        while (view := q.made_by(chain[-1], *VIEWS)) is not None:
            chain.append(q.operand(view, 0))
        if (softmax := _softmax_in_place(chain[-1], result)) is not None:
            replace(result, softmax)
            return True
        for source in reversed(chain):
            if q.same_dims(q.dims(source), q.dims(result)):
                replace(result, source)
                return True
            target = constant_target(q.dims(source), q.dims(result))
            if target is not None and _copies_a_count(source, target):
                continue
            if target is not None and (source is not chain[0] or _has_computed_target(node)):
                b = Builder(node)
                replace(result, b.Reshape(source, b.const(target, q.INT64)))
                return True
        if len(chain) > 1 and node.op_type == "Reshape" and q.attr(node, "allowzero"):
            node.replace_input_with(0, chain[-1])
            return True
        return False


def _copies_a_count(source: ir.Value, target: list[int]) -> bool:
    """Tell whether the -1 stands beside a size that values decide. If that is 0, Reshape fails."""
    copied = {dim for dim, size in zip(q.dims(source) or (), target, strict=False) if size == 0}
    if -1 not in target or not copied:
        return False
    upstream = list(q.reachable([source], q.data_sources))
    given = {dim for value in upstream if value.is_graph_input() for dim in q.dims(value) or ()}
    return not copied <= given and any(q.made_by(value, *_COUNTING) for value in upstream)


def _softmax_in_place(flat: ir.Value, result: ir.Value) -> ir.Value | None:
    """`result` without the views around a Softmax, if they keep its last axis and cancel."""
    softmax = q.made_by(flat, "Softmax")
    view = q.made_by(softmax.inputs[0], *VIEWS) if softmax is not None else None
    if softmax is None or view is None or q.only_reader(flat) is None:
        return None
    x, shape = q.operand(view, 0), q.dims(flat) or []
    on_last = q.attr(softmax, "axis", -1) in (-1, len(shape) - 1)
    keeps_last = q.same_dims(shape[-1:], (q.dims(x) or [])[-1:])
    if on_last and keeps_last and q.same_dims(q.dims(x), q.dims(result)):
        return Builder(softmax).Softmax(x, axis=-1)
    return None


def _has_computed_target(node: ir.Node) -> bool:
    return node.op_type == "Reshape" and q.stored(node.inputs[1]) is None

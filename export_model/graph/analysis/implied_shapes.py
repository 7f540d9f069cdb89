"""What the first layers of a graph tell about an input's shape."""

from __future__ import annotations

import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q


def implied_shape(start: ir.Value) -> list[int | None] | None:
    """If a reader fixes the rank, return the sizes that it needs, and None for the others."""
    for value in q.reachable([start], _of_same_shape):
        for node, index in value.uses():
            # A subgraph may not run, and may be there for another rank.
            if index == 0 and node.graph is start.graph and (shape := _taken_by(node)) is not None:
                return shape
    return None


def implied_width(start: ir.Value) -> int | None:
    """Return the size of the last axis, if a MatMul with a weight reads it."""
    for value in q.reachable([start], _of_same_shape):
        for node, index in value.uses():
            weight = q.stored(node.inputs[1]) if (q.kind(node), index) == ("MatMul", 0) else None
            if weight is not None and len(weight.shape) == 2:
                return weight.shape.numpy()[0]
    return None


def _of_same_shape(value: ir.Value) -> list[ir.Value]:
    def keeps_shape(node: ir.Node) -> bool:
        if q.kind(node) in ops.BROADCASTING:
            others = (q.constant(x) for x in q.operands(node) if x is not value)
            return all(data is not None and not data.shape for data in others)
        return node.inputs[0] is value and q.kind(node) in ops.UNARY

    return [node.outputs[0] for node in value.consumers() if keeps_shape(node)]


def _taken_by(node: ir.Node) -> list[int | None] | None:
    kind, tensor = q.kind(node), q.stored(q.optional(node, 1))
    weight = None if tensor is None else tensor.shape.numpy()
    if weight is not None and kind in ("Conv", "ConvTranspose"):
        channels = weight[1] * q.attr(node, "group", 1) if kind == "Conv" else weight[0]
        return [None, channels, *[None] * (len(weight) - 2)]
    if weight is not None and kind == "Gemm" and not q.attr(node, "transA"):
        return [None, weight[q.attr(node, "transB", 0)]]
    if weight is not None and kind in ops.RECURRENT:
        return [None, None, weight[-1]]
    if kind in ("AveragePool", "LpPool", "MaxPool"):
        return [None] * (2 + len(q.attr(node, "kernel_shape")))
    if kind == "Transpose" and (perm := q.attr(node, "perm")) is not None:
        after = implied_shape(node.outputs[0]) or [None] * len(perm)
        return [after[axis] for axis in q.inverse(perm)] if len(after) == len(perm) else None
    return None

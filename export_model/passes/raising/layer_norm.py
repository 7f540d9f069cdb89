"""Recognize a decomposed layer norm, as exporters wrote it before opset 17.

    (x - mean) / Sqrt(ReduceMean((x - mean) ** 2) + epsilon) * gamma + beta  ->  LayerNormalization

The op keeps its statistics in fp32 by itself. Decomposed, it would be cut up by casts, and
onnxruntime's own fusion of that gives a graph that does not load. It does not fire on any axis but
the last, or where something else reads the statistics.
"""

from __future__ import annotations

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.passes.base import NodePass


def averages_last_axis(node: ir.Node) -> bool:
    if not q.attr(node, "keepdims", 1):
        return False
    return q.integers(q.optional(node, 1)) in ([-1], [(q.rank(q.operand(node, 0)) or 0) - 1])


def is_square(node: ir.Node) -> bool:
    if q.kind(node) == "Pow":
        return q.scalar(node.inputs[1]) == 2
    return q.kind(node) == "Mul" and node.inputs[0] is node.inputs[1]


def consumer_chain(value: ir.Value, *kinds: str) -> list[ir.Node]:
    """Return the nodes of these kinds that follow the value, each as an only consumer, or []."""
    chain = []
    for kind in kinds:
        node = q.only_reader(value, kind)
        if node is None:
            return []
        chain.append(node)
        value = node.outputs[0]
    return chain


class RaiseLayerNorm(NodePass):
    name = "raise-layer-norm"

    def rewrite(self, node: ir.Node) -> bool:
        mean = q.made_by(node.inputs[1], "ReduceMean") if q.kind(node) == "Sub" else None
        if mean is None or not averages_last_axis(mean):
            return False
        x, centred = q.operand(node, 0), node.outputs[0]
        width = q.last_dim(x)
        squares = list(filter(is_square, q.readers(centred)))
        if mean.inputs[0] is not x or not squares or not isinstance(width, int):
            return False
        chain = consumer_chain(squares[0].outputs[0], "ReduceMean", "Add", "Sqrt", "Div")
        if not chain or not averages_last_axis(chain[0]) or chain[3].inputs[0] is not centred:
            return False
        epsilon = q.scalar(q.other_operand(chain[1], chain[0].outputs[0]))
        if epsilon is None or len(q.readers(centred)) != 2 or centred.is_graph_output():
            return False
        if q.rank(chain[3].outputs[0]) != q.rank(x):
            return False  # a constant of higher rank has added axes
        result, *parameters = q.affine_after(chain[3].outputs[0], [width])
        b = Builder(chain[3])
        gamma, beta = (b.const(data, x.dtype) for data in parameters)
        replace(result, b.LayerNormalization(x, gamma, beta, epsilon=epsilon))
        return True

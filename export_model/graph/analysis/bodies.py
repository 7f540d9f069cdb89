"""Bringing measurements out of the bodies of If, Loop and Scan, where a session can return them."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder

CONTROL_FLOW = ("If", "Loop", "Scan")
_NEUTRAL = {"ReduceMax": -np.inf, "ReduceSum": 0}


class Bodies:
    """The subgraphs of a model, each with the node that holds it."""

    def __init__(self, model: ir.Model) -> None:
        self.main_graph, nodes = model.graph, q.all_nodes(model.graph)
        self._owners = {body: node for node in nodes for body in q.subgraphs(node)}

    def around(self, node: ir.Node) -> list[ir.Node]:
        """Return the nodes whose bodies hold this one, from the innermost outwards."""
        if node.graph not in self._owners:
            return []
        return [self._owners[node.graph], *self.around(self._owners[node.graph])]

    def carry_out(self, vector: ir.Value, length: int, reduction: str) -> ir.Value:
        """Return an fp32 vector as a value of the main graph.

        `reduction` is ReduceSum or ReduceMax, and merges a loop's iterations. A body that does not
        run gives 0 or -inf.
        """
        while vector.graph in self._owners:
            node, parts = self._owners[vector.graph], {}
            for body in q.subgraphs(node):
                neutral = np.full(length, _NEUTRAL[reduction], np.float32)
                b = Builder.at_end(body, "statistics")
                parts[body] = b.Identity(vector if body is vector.graph else neutral)
                parts[body].type, parts[body].shape = ir.TensorType(q.FLOAT), ir.Shape([length])
            vector = add_output(node, parts, reduction)
        return vector


def add_output(node: ir.Node, vectors: Mapping[ir.Graph, ir.Value], reduction: str) -> ir.Value:
    """Give the node one more output, from an fp32 vector in each body, reduced over iterations."""
    for body, vector in vectors.items():
        body.outputs.append(vector)
    for name in ("scan_output_axes", "scan_output_directions"):
        if name in node.attributes:
            node.attributes[name] = ir.AttrInt64s(name, [*q.attr(node, name), 0])
    b = Builder(node, after=True)
    node.resize_outputs(len(node.outputs) + 1)
    result = node.outputs[-1]
    result.name, result.type = b.name(), ir.TensorType(q.FLOAT)
    return result if node.op_type == "If" else b.op(reduction, result, [0], keepdims=0)

"""A graph's random nodes, and the numbers by which they are recognized at every stage."""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes import common

from export_model.graph import ops
from export_model.graph import query as q

STREAM = "noise_stream"
"""Node metadata: which of its source model's random ops the node is. The saved file keeps it."""


def is_random(node: ir.Node) -> bool:
    """Tell whether it draws random numbers. A Dropout does so only in training mode."""
    if q.kind(node) != "Dropout":
        return q.kind(node) in ops.RANDOM
    ratio, training = (q.optional(node, index) for index in (1, 2))
    return training is not None and q.scalar(training) != 0 and q.scalar(ratio) != 0


def random_nodes(model: ir.Model) -> list[ir.Node]:
    """Return them in graph order, with those of subgraphs and local functions."""
    graphs = (model.graph, *(function.graph for function in model.functions.values()))
    return [node for graph in graphs for node in q.all_nodes(graph) if is_random(node)]


def number_random_nodes(model: ir.Model) -> None:
    """Give each its stream. Call it before any node is moved or removed."""
    if model.functions and random_nodes(model):
        common.InlinePass()(model)  # each call of a function draws its own numbers
    for stream, node in enumerate(random_nodes(model)):
        node.metadata_props[STREAM] = str(stream)

"""Choosing each group norm's algorithm by its size. The choice applies once it is channels-last."""

from __future__ import annotations

import math

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.composite_ops import GROUP_NORM
from export_model.shapes.axes import Shapes
from export_model.targets.cpu.group_norm import bands
from export_model.targets.target import Algorithms

FOLDED, BANDED = "folded", "banded"
_SMALLEST_FOLDED = 1 << 16


def choose_norms(model: ir.Model, shapes: Shapes) -> dict[str, str]:
    """Return the algorithm of each large group norm, by node name, for the tensors' `shapes`."""
    choices = {}
    for node in model.graph.all_nodes():
        size = math.prod(shapes.get(q.name_of(node.outputs[0]), ()))
        if q.kind(node) == GROUP_NORM and size >= _SMALLEST_FOLDED:
            choices[q.name_of(node)] = BANDED if size >= bands.SMALLEST else FOLDED
    return choices


def norm_algorithm(algorithms: Algorithms, node: ir.Node) -> str | None:
    is_last = q.kind(node) == GROUP_NORM and q.attr(node, "channels_last")
    return algorithms.get(q.name_of(node)) if is_last else None

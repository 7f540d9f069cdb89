"""Give each expert a MatMul of its own, on the rows that chose it.

    ExpertMatMul(x, experts, W0, W1, ...)
        ->  x0, x1, ... = Split(x, the count of each expert);  Concat(x0 @ W0, x1 @ W1, ...)

The weights stay constants, so a runtime packs them once, and never copies or reads an unused one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace, typed_like
from export_model.graph.composite_ops import EXPERT_MATMUL
from export_model.passes.base import NodePass

_T = TypeVar("_T")

DISPATCH_OR_COMBINE = "moe_dispatch_or_combine"
"""Node metadata, on the Split that dispatches the rows and the Concat that combines the results."""


def for_each_expert(
    b: Builder,
    node: ir.Node,
    rows: ir.Value,
    weights: Sequence[_T],
    multiply: Callable[[ir.Value, _T], ir.Value],
) -> ir.Value:
    """Compute an `ExpertMatMul` from `rows`, with one `multiply(part, weight)` for each expert.

    The part of an expert that no token chose is empty, so its kernel returns at once.
    """
    experts = q.operand(node, 1)
    ones = b.Expand([1], b.Shape(experts))
    counts = b.ScatterElements(np.zeros(len(weights), np.int64), experts, ones, reduction="add")
    split = b.node("Split", rows, counts, outputs=len(weights), axis=0)
    results = []
    for part, weight in zip(split.outputs, weights, strict=True):
        typed_like(part, rows, [None, q.last_dim(rows)])
        results.append(multiply(part, weight))
    concat = b.node("Concat", *results, axis=0)
    split.metadata_props[DISPATCH_OR_COMBINE] = concat.metadata_props[DISPATCH_OR_COMBINE] = "1"
    return typed_like(concat.outputs[0], results[0], q.dims(node.outputs[0]))


class LowerExperts(NodePass):
    name = "lower-experts"
    required = True

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) != EXPERT_MATMUL:
            return False
        b, (rows, _, *weights) = Builder(node), q.operands(node)
        replace(node.outputs[0], for_each_expert(b, node, rows, weights, b.MatMul))
        return True

"""Rewrite the patterns that onnxruntime 1.32's optimizer crashes on or gets wrong.

    MatMul(Transpose(x) in fp16, W)  ->  MatMul(Transpose(x), Unsqueeze(W))
    Pad(x, pads, axes)               ->  Pad(x, pads for every axis)

Its MatmulTransposeFusion dies where the Transpose moves the first axis behind the other batch axes,
a Cast lies between the two, and the operands' ranks differ. On the CPU it adds that Cast itself.
Its transpose optimizer permutes a Pad's pads as if there were no `axes`.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder
from export_model.passes.base import NodePass


class AvoidRuntimeFaults(NodePass):
    name = "avoid-runtime-faults"
    required = True

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) == "MatMul":
            return _equalize_ranks(node)
        return q.kind(node) == "Pad" and pad_every_axis(node)


def _is_hazardous(value: ir.Value) -> bool:
    transpose = q.made_by(q.behind(value, "Cast", "Identity"), "Transpose")
    if transpose is None or (perm := q.permutation(transpose)) is None or len(perm) < 3:
        return False
    *batch, last = range(1, len(perm))
    rotates = perm in ((*batch, 0, last), (*batch, last, 0))
    return rotates and (value.dtype == q.FLOAT16 or value.producer() is not transpose)


def _equalize_ranks(node: ir.Node) -> bool:
    ranks = [q.rank(value) or 0 for value in q.operands(node)]
    if min(ranks) < 2 or ranks[0] == ranks[1] or not any(map(_is_hazardous, q.operands(node))):
        return False
    lower = ranks.index(min(ranks))
    added = list(range(max(ranks) - min(ranks)))
    node.replace_input_with(lower, Builder(node).Unsqueeze(node.inputs[lower], added))
    return True


def pad_every_axis(node: ir.Node) -> bool:
    axes, rank = q.integers(q.optional(node, 3)), q.rank(q.operand(node, 0))
    if axes is None or rank is None:
        return False
    b, given = Builder(node), q.integers(node.inputs[1])
    indices = [axis % rank + offset for offset in (0, rank) for axis in axes]
    pads = np.zeros(2 * rank, np.int64)
    if given is not None:
        pads[indices] = given
    whole = b.const(pads) if given is not None else b.ScatterElements(pads, indices, node.inputs[1])
    node.replace_input_with(1, whole)
    node.resize_inputs(2 if node.inputs[2] is None else 3)
    return True

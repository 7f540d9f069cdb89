"""Recognize the form in which exporters write a group norm.

    Reshape(InstanceNormalization(Reshape(x, [0, groups, -1]))) * gamma + beta  ->  GroupNorm(x)

It does not fire if the InstanceNormalization has a scale or bias of its own, or if anything else
reads a tensor in between.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.graph.ops import DOMAIN
from export_model.passes.base import NodePass


class RaiseGroupNorm(NodePass):
    name = "raise-group-norm"

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) != "InstanceNormalization":
            return False
        grouping, ones, zeros = (
            q.made_by(node.inputs[0], "Reshape"),
            *map(q.constant, node.inputs[1:]),
        )
        if grouping is None or ones is None or zeros is None or (ones != 1).any() or zeros.any():
            return False
        x, groups = q.operand(grouping, 0), ones.size
        shape, back = q.dims(x) or [], q.only_reader(node.outputs[0], "Reshape")
        if back is None or len(shape) < 3 or not isinstance(shape[1], int) or shape[1] % groups:
            return False
        measured = q.made_by(back.inputs[1], "Shape")
        restored = q.same_dims(q.dims(back.outputs[0]), shape) or (
            measured is not None and measured.inputs[0] is x and not any(q.attrs(measured).values())
        )
        by_group = q.integers(grouping.inputs[1]) == [0, groups, -1] or q.same_dims(
            (q.dims(grouping.outputs[0]) or [])[:2], [shape[0], groups]
        )
        if not restored or not by_group:
            return False
        column = [shape[1]] + [1] * (len(shape) - 2)
        result, scale = q.through_constant(back.outputs[0], "Mul", column)
        result, shift = q.through_constant(result, "Add", column)
        b = Builder(node)
        gamma, beta = (
            b.const(np.ravel(np.full(column, n) if data is None else data), x.dtype)
            for data, n in ((scale, 1), (shift, 0))
        )
        epsilon = q.attr(node, "epsilon", 1e-5)
        replace(result, b.GroupNorm(x, gamma, beta, domain=DOMAIN, groups=groups, epsilon=epsilon))
        return True

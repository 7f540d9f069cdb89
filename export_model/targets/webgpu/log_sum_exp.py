"""Take the largest value out of a ReduceLogSumExp, whose kernel overflows from 89 on.

ReduceLogSumExp(x)  ->  Log(ReduceSum(Exp(x - top))) + top
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace, typed_like
from export_model.passes.base import NodePass


class ShiftLogSumExp(NodePass):
    name = "shift-log-sum-exp"

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) != "ReduceLogSumExp" or node.outputs[0].dtype != q.FLOAT:
            return False
        b, x, axes = Builder(node), q.operand(node, 0), q.optional(node, 1)
        limit = float(np.finfo(np.float32).max)  # so that a row of -inf gives no NaN
        top = b.Clip(b.ReduceMax(x, axes, **q.attrs(node) | {"keepdims": 1}), -limit, limit)
        total = b.ReduceSum(b.Exp(b.Sub(x, top)), axes, **q.attrs(node))
        result = b.Add(b.Log(total), b.Reshape(top, b.Shape(total), allowzero=1))
        replace(node.outputs[0], typed_like(result, node.outputs[0]))
        return True

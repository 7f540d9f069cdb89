"""Rewrites that save dispatches, given how onnxruntime rearranges a graph as it loads it.

    x + Reshape(t, [n, c, 1, 1])  ->  x + Transpose(Reshape(t, [n, 1, 1, c]))
    Unsqueeze(Transpose(bias))    ->  Reshape(Transpose(bias))
    norm * gamma + beta           ->  BatchNormalization(norm, gamma, beta, 0, 1)

onnxruntime cancels the first Transpose against one that it would otherwise add and run. It would
push the second, on a relative position bias, through the scores of every attention that uses it.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace, typed_like
from export_model.passes.base import NodePass


class ChannelsLastBias(NodePass):
    name = "channels-last-bias"

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) not in ("Reshape", "Unsqueeze") or q.rank(q.operand(node, 0)) != 2:
            return False
        flat, result = q.operand(node, 0), node.outputs[0]
        add, shape = q.only_reader(result, "Add"), q.dims(result) or []
        if add is None or q.stored(flat) is not None or shape[2:] != [1, 1]:
            return False
        follows_conv = q.made_by(q.behind(q.other_operand(add, result), "Add"), "Conv")
        if not follows_conv or not q.same_dims(shape[1:2], (q.dims(flat) or [])[1:]):
            return False
        b = Builder(node)
        replace(result, b.Transpose(b.Unsqueeze(flat, [1, 2]), perm=(0, 3, 1, 2)))
        return True


class HoldTransposes(NodePass):
    name = "hold-transposes"

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) != "Unsqueeze" or q.integers(q.optional(node, 1)) != [0]:
            return False
        x, result = q.operand(node, 0), node.outputs[0]
        if q.made_by(x, "Transpose") is None or q.rank(x) != 3:
            return False
        b = Builder(node)
        held = b.Reshape(x, b.Concat([1], b.Shape(x), axis=0), allowzero=1)
        replace(result, typed_like(held, result))
        return True


class FuseScaleAndShift(NodePass):
    name = "fuse-scale-and-shift"

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) != "Reshape" or not q.made_by(node.inputs[0], "InstanceNormalization"):
            return False
        x = node.outputs[0]
        shape = q.dims(x) or []
        if len(shape) != 4 or not isinstance(shape[1], int):
            return False
        result, gamma, beta = q.affine_after(x, [shape[1], 1, 1])
        if q.only_reader(x, "Mul") is None or (add := q.made_by(result, "Add")) is None:
            return False
        b, parameters = Builder(add), (gamma, beta, np.zeros(shape[1]), np.ones(shape[1]))
        fused = b.BatchNormalization(x, *(b.const(p, x.dtype) for p in parameters), epsilon=0.0)
        replace(result, typed_like(fused, result))
        return True

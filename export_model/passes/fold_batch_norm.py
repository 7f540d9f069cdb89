"""Fold an inference-mode BatchNormalization into the Conv before it.

    BatchNormalization(Conv(x, W, b))  ->  Conv(x, W * s, (b - mean) * s + beta)

It does not fire when the Conv's output has another user or a parameter is computed.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.passes.base import NodePass


class FoldBatchNorm(NodePass):
    name = "fold-batch-norm"

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) != "BatchNormalization" or q.attr(node, "training_mode", 0):
            return False
        conv = q.made_by(node.inputs[0], "Conv")
        if conv is None or q.only_reader(conv.outputs[0]) is not node:
            return False
        weight = q.stored(conv.inputs[1])
        tensors = [q.stored(value) for value in q.operands(node)[1:] + q.operands(conv)[2:]]
        if weight is None or None in tensors or len(q.operand(conv, 1).uses()) > 1:
            return False
        gamma, beta, mean, variance, *bias = (
            q.read(t).astype(float) for t in tensors if t is not None
        )
        scale = gamma / np.sqrt(variance + q.attr(node, "epsilon", 1e-5))
        shift = (sum(bias) - mean) * scale + beta
        b = Builder(node)
        b.metadata = dict(conv.metadata_props)
        scale = scale.reshape(-1, *[1] * (len(weight.shape) - 1))
        scaled = b.Mul(conv.inputs[1], b.const(scale, weight.dtype))
        fused = b.Conv(conv.inputs[0], scaled, b.const(shift, weight.dtype), **q.attrs(conv))
        replace(node.outputs[0], fused)
        return True

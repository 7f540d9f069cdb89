"""Fold an inference-mode batch norm into the Conv before it.

    BatchNormalization(Conv(x, W, b))  ->  Conv(x, W * s, (b - mean) * s + beta)
    Conv(x, W, b) * s + t              ->  Conv(x, W * s, b * s + t), as a frozen one is written

It does not fire when the Conv's output has another user, a parameter is computed, or the scale is
not finite.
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
        weight = q.stored(node.inputs[1]) if q.kind(node) == "Conv" else None
        if weight is None or len(q.operand(node, 1).uses()) > 1:
            return False
        given = q.optional(node, 2)
        bias = 0 if given is None else q.small_weight(given)
        column = [weight.shape.numpy()[0]] + [1] * (len(weight.shape) - 2)
        output = node.outputs[0]
        result, scale, shift = _norm_after(output) or q.affine_after(output, column)
        if result is output or bias is None or not np.isfinite(scale).all():
            return False
        b = Builder(node)
        scaled = b.Mul(node.inputs[1], b.const(scale.reshape(*column, 1), weight.dtype))
        shifted = b.const(bias * scale.astype(float) + shift, weight.dtype)
        replace(result, b.Conv(node.inputs[0], scaled, shifted, **q.attrs(node)))
        return True


def _norm_after(value: ir.Value) -> tuple[ir.Value, np.ndarray, np.ndarray] | None:
    """The result of the BatchNormalization that reads `value`, with its scale and shift."""
    norm = q.only_reader(value, "BatchNormalization")
    if norm is None or q.attr(norm, "training_mode", 0):
        return None
    found = map(q.small_weight, norm.inputs[1:])
    parameters = [data.astype(float) for data in found if data is not None]
    if len(parameters) < 4:
        return None
    gamma, beta, mean, variance = parameters
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance + q.attr(norm, "epsilon", 1e-5))
        return norm.outputs[0], scale, beta - mean * scale

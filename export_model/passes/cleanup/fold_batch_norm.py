"""Fold an inference-mode batch norm, or any scale and shift by channel, into the Conv before it.

    BatchNormalization(Conv(x, W, b))  ->  Conv(x, W * s, (b - mean) * s + beta)
    Conv(x, W, b) * s + t              ->  Conv(x, W * s, b * s + t), as a frozen one is written

A whole chain of them is folded, and into a ConvTranspose too. It does not fire when the Conv's
output has another user, a parameter is computed, or the result is not finite.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.passes.base import NodePass

_Step = tuple[ir.Value, np.ndarray | float, np.ndarray | float]
"""The result of `value * scale + shift`, with the scale and the shift."""


class FoldBatchNorm(NodePass):
    name = "fold-batch-norm"

    def rewrite(self, node: ir.Node) -> bool:
        axis = _axis_of_output_channels(node)
        weight = None if axis is None else q.stored(node.inputs[1])
        if axis is None or weight is None or len(q.operand(node, 1).uses()) > 1:
            return False
        given, shape = q.optional(node, 2), weight.shape.numpy()
        bias = np.zeros(shape[axis]) if given is None else q.small_weight(given)
        if bias is None:
            return False
        result, scale, shift = node.outputs[0], np.ones(shape[axis]), bias.astype(float)
        column = (1, shape[axis], *[1] * (len(shape) - 2))
        with np.errstate(all="ignore"):
            while (step := affine_step(result, column)) is not None:
                result, scale, shift = step[0], scale * step[1], shift * step[1] + step[2]
            scale, shift = (x.astype(weight.dtype.numpy()) for x in (scale, shift))
        if result is node.outputs[0] or not np.isfinite([scale, shift]).all():
            return False
        b = Builder(node)
        scaled = b.Mul(node.inputs[1], scale.reshape(-1, *[1] * (len(shape) - 1 - axis)))
        replace(result, b.op(node.op_type, node.inputs[0], scaled, shift, **q.attrs(node)))
        return True


def _axis_of_output_channels(node: ir.Node) -> int | None:
    """In the weight. A ConvTranspose with groups has no such axis."""
    if q.kind(node) == "ConvTranspose" and q.attr(node, "group", 1) == 1:
        return 1
    return 0 if q.kind(node) == "Conv" else None


def affine_step(value: ir.Value, column: tuple[int, ...]) -> _Step | None:
    """Step past one op that scales or shifts each channel. `column` is such a vector's shape."""
    return _norm_after(value) or _constant_after(value, column)


def _norm_after(value: ir.Value) -> _Step | None:
    norm = q.only_reader(value, "BatchNormalization")
    if norm is None or q.attr(norm, "training_mode", 0):
        return None
    found = map(q.small_weight, norm.inputs[1:])
    parameters = [data.astype(float) for data in found if data is not None]
    if len(parameters) < 4:
        return None
    gamma, beta, mean, variance = parameters
    scale = gamma / np.sqrt(variance + q.attr(norm, "epsilon", 1e-5))
    return norm.outputs[0], scale, beta - mean * scale


def _constant_after(value: ir.Value, column: tuple[int, ...]) -> _Step | None:
    """Step past a Mul or an Add of one number, or of one for each channel."""
    node = q.only_reader(value, "Add", "Mul")
    data = None if node is None else q.small_weight(q.other_operand(node, value))
    if node is None or data is None:
        return None
    if data.shape not in (column, column[1:]) and (data.size != 1 or data.ndim > len(column)):
        return None
    vector = data.astype(float).ravel()
    return (node.outputs[0], vector, 0) if node.op_type == "Mul" else (node.outputs[0], 1, vector)

"""Rewrite an RMS norm as the one pattern that onnxruntime turns into a single kernel.

    x * Reciprocal(Sqrt(ReduceMean(x * x) + epsilon)) * a * b
        ->  x / Sqrt(ReduceMean(Pow(x, 2)) + epsilon) * (a * b)

Opset 20 has no op for it, and onnxruntime's own is one that no other tool knows. It fires only in
fp32 between fp32 neighbours, since the runtime's fusion across Casts may give a graph that does not
load. It does not fire on any axis but the last, or where something else reads the statistics.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.passes.base import NodePass
from export_model.passes.raising.layer_norm import averages_last_axis, consumer_chain, is_square


class RmsNorm(NamedTuple):
    x: ir.Value
    result: ir.Value
    gamma: np.ndarray
    epsilon: float
    is_fusable: bool
    """Whether it already is the pattern that onnxruntime fuses."""
    nodes: list[ir.Node]
    """Those up to the division."""


class FuseRmsNorm(NodePass):
    name = "fuse-rms-norm"

    def rewrite(self, node: ir.Node) -> bool:
        norm = find_rms_norm(node)
        return norm is not None and self.emit(node, norm)

    def emit(self, node: ir.Node, norm: RmsNorm) -> bool:
        x, result, gamma, epsilon, is_fusable, _ = norm
        beside = [x.producer(), *result.consumers()]
        if is_fusable or any(each is not None and q.kind(each) == "Cast" for each in beside):
            return False
        b = Builder(result.producer() or node)
        mean = b.ReduceMean(b.Pow(x, 2.0), [-1])
        replace(result, b.Mul(b.Div(x, b.Sqrt(b.Add(mean, epsilon))), gamma))
        return self.chose("RMS norms", node, "SimplifiedLayerNormalization, at load")


def find_rms_norm(node: ir.Node) -> RmsNorm | None:
    """Return the fp32 norm that starts by squaring its input in this node."""
    if not is_square(node):
        return None
    root = consumer_chain(node.outputs[0], "ReduceMean", "Add", "Sqrt")
    if not root or not averages_last_axis(root[0]):
        return None
    x, deviation = q.operand(node, 0), root[2].outputs[0]
    width = q.last_dim(x)
    epsilon = q.scalar(q.other_operand(root[1], root[0].outputs[0]))
    steps = consumer_chain(deviation, "Reciprocal", "Mul") or consumer_chain(deviation, "Div")
    if not steps or epsilon is None or not isinstance(width, int) or x.dtype != q.FLOAT:
        return None
    last, divides = steps[-1], len(steps) == 1
    if x not in last.inputs[: 1 if divides else 2] or q.rank(last.outputs[0]) != q.rank(x):
        return None
    result, scales = follow_channel_scales(last.outputs[0], width)
    gamma = np.prod([np.ones(width), *scales], axis=0, dtype=np.float32)
    is_fusable = divides and node.op_type == "Pow" and len(scales) == 1
    return RmsNorm(x, result, gamma, epsilon, is_fusable, [node, *root, *steps])


def follow_channel_scales(value: ir.Value, width: int) -> tuple[ir.Value, list[np.ndarray]]:
    """Follow each Mul by a constant vector, as of SmoothQuant. Return the end and the vectors."""
    scales = []
    while (mul := q.only_reader(value, "Mul")) is not None:
        data = q.small_weight(q.behind(q.other_operand(mul, value), "Cast"))
        if data is None or data.shape != (width,):
            break
        value = mul.outputs[0]
        scales.append(data)
    return value, scales

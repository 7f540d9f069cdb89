"""A channels-last group norm, as statistics of each row and then one scale and shift.

Before a norm there are often ops that scale or shift whole channels: a bias, a time embedding, the
scales of an 8-bit result. They move each channel's mean and variance in a known way, so they need
never be applied to the large tensor.
"""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder
from export_model.passes.lowering.group_norm import channel_count, group_mean


def by_channel(node: ir.Node | None) -> tuple[ir.Value, ir.Value] | None:
    """The operands of a Mul or an Add, if the second is the same all over an image."""
    if node is None or q.kind(node) not in ("Add", "Mul"):
        return None
    for x, factor in (q.operands(node), q.operands(node)[::-1]):
        shape = q.dims(factor)
        flat = shape is not None and set(shape[-3:-1]) <= {1} and x is not factor
        if flat and q.same_dims(q.dims(x), q.dims(node.outputs[0])):
            return x, factor
    return None


@dataclass(frozen=True)
class NormSource:
    norm: ir.Node
    raw: ir.Value
    """In fp32, or quantized to 8 bits."""
    steps: tuple[ir.Node, ...]
    """The ops from there to the norm."""

    @classmethod
    def of(cls, norm: ir.Node) -> NormSource:
        x, steps = q.operand(norm, 0), []
        while (node := x.producer()) and node.graph is norm.graph and q.only_reader(x):
            if operands := by_channel(node):
                if q.made_by(q.behind(operands[0], "Cast"), "MatMulInteger"):
                    break  # onnxruntime fuses that step into the MatMul
                x = operands[0]
            elif _dequantizes(node):
                x = q.operand(node, 0)
            else:
                break
            steps.append(node)
            if x.dtype != norm.outputs[0].dtype:
                break
        return cls(norm, x, tuple(reversed(steps)))

    def widened(self, b: Builder, raw: ir.Value) -> ir.Value:
        return b.cast(raw, self.norm.outputs[0].dtype)

    def row_statistics(self, b: Builder, rows: ir.Value) -> list[ir.Value]:
        """The mean and the variance along the width, of rows that are widened."""
        mean = b.ReduceMean(rows, [-2])
        if self.raw.dtype == rows.dtype:
            centred = b.Sub(rows, mean)
            return [mean, b.ReduceMean(b.Mul(centred, centred), [-2])]
        # Quantized values are small integers, so this difference loses far less than rounding did.
        return [mean, b.Relu(b.Sub(b.ReduceMean(b.Mul(rows, rows), [-2]), b.Mul(mean, mean)))]

    def factors(self, b: Builder, means: ir.Value, variances: ir.Value) -> list[ir.Value]:
        """From the rows' statistics, the scale and shift that make the norm's result of `raw`."""
        own = b.ReduceMean(means, [1])
        between = b.Sub(means, own)
        variance = b.ReduceMean(b.Add(variances, b.Mul(between, between)), [1])
        mean, gain = self._moved(b, own)
        if gain is not None:
            variance = b.Mul(variance, b.Mul(gain, gain))
        grouping = q.attr(self.norm, "groups"), channel_count(self.norm)
        offset = b.Sub(mean, group_mean(b, mean, *grouping))
        variance = group_mean(b, b.Add(variance, b.Mul(offset, offset)), *grouping)
        _, gamma, beta = q.operands(self.norm)
        scale = b.Div(gamma, b.Sqrt(b.Add(variance, float(q.attr(self.norm, "epsilon")))))
        whole = scale if gain is None else b.Mul(scale, gain)
        return [whole, b.Add(b.Sub(b.Mul(offset, scale), b.Mul(own, whole)), beta)]

    def _moved(self, b: Builder, mean: ir.Value) -> tuple[ir.Value, ir.Value | None]:
        """A mean after the steps, and all that they multiply by."""
        gain = None
        for node in self.steps:
            if operands := by_channel(node):
                factor = operands[1]
            else:
                factor, zero = q.operand(node, 1), q.scalar(q.optional(node, 2))
                mean = b.Sub(mean, zero or 0.0)
            if node.op_type == "Add":
                mean = b.Add(mean, factor)
            else:
                mean, gain = b.Mul(mean, factor), factor if gain is None else b.Mul(gain, factor)
        return mean, gain


def _dequantizes(node: ir.Node) -> bool:
    if q.kind(node) != "DequantizeLinear" or q.dims(q.operand(node, 1)) != []:
        return False
    zero = q.optional(node, 2)
    return q.operand(node, 0).dtype == ir.DataType.UINT8 and (
        zero is None or q.scalar(zero) is not None
    )

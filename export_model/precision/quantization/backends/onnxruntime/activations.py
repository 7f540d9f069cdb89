"""Dynamic quantization of a layer's input to uint8, with scales that are found at run time.

Nothing is clipped, since each scale comes from the values that it is for. The zero point is a
constant, so the quantized values of one token or batch item do not depend on any other.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder
from export_model.precision.quantization.backends.input_ranges import InputRange, range_top


class QuantizedInput(NamedTuple):
    """It stands for `(values - zero_point) * scale * gain * row_scales`."""

    values: ir.Value
    scale: ir.Value
    """A scalar. It is not a constant, or onnxruntime would not fuse it into the MatMul."""
    zero_point: ir.Value
    row_scales: ir.Value | None = None
    """One for each token or batch item, with the rank of `values`."""
    gain: float = 1

    def rescaled(self, b: Builder, sums: ir.Value, weight_scales: np.ndarray) -> ir.Value:
        """Scale the sums of its products with integer weights."""
        y = b.Mul(sums, b.Mul(self.scale, weight_scales * np.float32(self.gain)))
        return y if self.row_scales is None else b.Mul(y, self.row_scales)


def per_tensor(b: Builder, x: ir.Value) -> QuantizedInput:
    """Quantize with one scale. onnxruntime fuses this into the MatMul that follows."""
    values, scale, zero_point = b.node("DynamicQuantizeLinear", x, outputs=3).outputs
    return QuantizedInput(values, scale, zero_point)


def per_token(b: Builder, x: ir.Value, known: InputRange) -> QuantizedInput:
    """Quantize with a scale for each vector along the last axis."""
    last_axis = [(q.rank(x) or 0) - 1]
    if known.lowest is None and not known.keeps_nan:
        # The fewest ops. A row of zeros is quantized to any values, and then scaled by 0.
        scales = b.ReduceMax(b.Abs(x), last_axis)
    else:
        scales = range_top(b, lambda op: b.op(op, x, last_axis), known)
    zero_point, unit = b.const(np.uint8(known.zero_point)), 1 / (255 - known.zero_point)
    values = b.QuantizeLinear(b.Div(x, scales), unit, zero_point)
    return QuantizedInput(values, _one_255th(b, scales), zero_point, scales, 255 * unit)


def per_item(
    b: Builder, x: ir.Value, known: InputRange, single_item: bool, channels_last: bool
) -> QuantizedInput:
    """Quantize with a scale for each index of axis 0. With `single_item`, that axis is 1 long."""
    axes, height = list(range(1, q.rank(x) or 0)), 1 if channels_last else 2

    def reduce(op: str) -> ir.Value:
        # Row by row first, since onnxruntime reduces one item on one thread.
        rows = b.op(op, x, [axis for axis in axes if axis != height], keepdims=0)
        return b.op(op, rows, [0, 1] if single_item else [1], keepdims=0)

    zero_point = b.const(np.uint8(known.zero_point))
    scales = b.Div(range_top(b, reduce, known), 255.0 - known.zero_point)
    if single_item:
        return QuantizedInput(b.QuantizeLinear(x, scales, zero_point), scales, zero_point)
    values = b.QuantizeLinear(x, scales, b.Expand(zero_point, b.Shape(scales)), axis=0)
    return QuantizedInput(values, _one_255th(b, scales), zero_point, b.Unsqueeze(scales, axes), 255)


def _one_255th(b: Builder, scales: ir.Value) -> ir.Value:
    """Emit 1/255 in a way that is not folded: as the scale of `scales ** 0`, which is all ones.

    onnxruntime's fused MatMul cannot take `scales` itself, since it would scale the bias too.
    """
    return per_tensor(b, b.Pow(scales, 0.0)).scale

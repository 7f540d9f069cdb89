"""Rounding a layer's input to 8 bits, with scales that are found at run time.

Nothing is clipped, since each scale comes from the values that it is for. The zero point is a
constant, so a row's or an item's levels depend on nothing beside it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.builder import Builder
from export_model.graph.whole_ops import GROUP_NORM
from export_model.precision.quantization.observers import Statistics

_TINY = 1e-30
_LOWEST_SILU = -0.2785
_SAME_VALUES = ops.VIEWS | {"Cast", "Transpose"}


class Quantized(NamedTuple):
    """It stands for `(levels - zero) * step * gain * scales`."""

    levels: ir.Value
    step: ir.Value
    """A scalar. It is no constant, or onnxruntime would not fuse it into the product."""
    zero: ir.Value
    scales: ir.Value | None = None
    """One for each row or item, with the rank of the levels."""
    gain: float = 1


class Bounds(NamedTuple):
    """What the graph proves about an input."""

    zero: int = 128
    lowest: float | None = None
    """No value is under it, which saves looking for the smallest."""
    hidden_nan: bool = False
    """Whether a NaN may stand among numbers, and is to reach the result."""


def bounds_of(value: ir.Value, factors: np.ndarray, seen: Statistics) -> Bounds:
    """For `value * factors`, with one factor for each channel."""
    value = q.behind(value, "MaxPool", *_SAME_VALUES)
    if q.made_by(value, "Relu") is not None:
        return Bounds(0, 0.0)
    if not _is_silu_of_group_norm(value):  # without the norm, the bound would drown a quiet item
        return Bounds()
    lowest, high = _LOWEST_SILU * float(factors.max()), np.median((seen.high * factors).max(1))
    return Bounds(int(np.clip(np.ceil(255 * lowest / (lowest - max(high, 0))), 8, 128)), lowest)


def _is_silu_of_group_norm(value: ir.Value) -> bool:
    product = q.made_by(value, "Mul")
    for x in q.operands(product) if product else ():
        gate = q.made_by(q.other_operand(product, x), "Sigmoid") if product else None
        if gate is not None and gate.inputs[0] is x:
            return q.made_by(x, GROUP_NORM) is not None
    return False


def is_normalized(value: ir.Value) -> bool:
    """Whether it comes from a layer norm or an RMS norm over its last axis."""
    while (node := q.made_by(value := q.behind(value, "Cast"), "Mul")) is not None:
        factors = [x for x in q.operands(node) if q.stored(x) is None]
        if len(factors) != 1:
            return any(map(_is_inverse_rms, factors))
        (value,) = factors
    return q.made_by(value, "LayerNormalization") is not None


def _is_inverse_rms(value: ir.Value) -> bool:
    root = q.made_by(q.behind(value, "Reciprocal"), "Sqrt")
    mean = root and q.made_by(q.behind(q.operand(root, 0), "Add"), "ReduceMean")
    return mean is not None and q.integers(q.optional(mean, 1)) in (
        [-1],
        [(q.rank(value) or 0) - 1],
    )


def with_one_scale(b: Builder, x: ir.Value) -> Quantized:
    """For a tensor that holds one item. onnxruntime fuses it into a product that follows."""
    levels, step, zero = b.node("DynamicQuantizeLinear", x, outputs=3).outputs
    return Quantized(levels, step, zero)


def by_row(b: Builder, x: ir.Value, bounds: Bounds) -> Quantized:
    """A scale for each vector along the last axis."""
    scales = _largest(b, lambda op: b.op(op, x, [(q.rank(x) or 0) - 1]), bounds)
    zero, step = b.const(np.uint8(bounds.zero)), 1 / (255 - bounds.zero)
    levels = b.QuantizeLinear(b.Div(x, scales), step, zero)
    return Quantized(levels, _one_255th(b, scales), zero, scales, 255 * step)


def by_item(b: Builder, x: ir.Value, bounds: Bounds, channels_last: bool, one: bool) -> Quantized:
    """A scale for each index of axis 0. With `one`, that axis is known to be 1 long."""
    axes, height = list(range(1, q.rank(x) or 0)), 1 if channels_last else 2

    def reduced(op: str) -> ir.Value:
        """Row by row first, since onnxruntime reduces one item on one thread."""
        rows = b.op(op, x, [axis for axis in axes if axis != height], keepdims=0)
        return b.op(op, rows, [0, 1] if one else [1], keepdims=0)

    zero = b.const(np.uint8(bounds.zero))
    steps = b.Div(_largest(b, reduced, bounds), 255.0 - bounds.zero)
    if one:
        return Quantized(b.QuantizeLinear(x, steps, zero), steps, zero)
    levels = b.QuantizeLinear(x, steps, b.Expand(zero, b.Shape(steps)), axis=0)
    return Quantized(levels, _one_255th(b, steps), zero, b.Unsqueeze(steps, axes), 255)


def _largest(b: Builder, reduced: Callable[[str], ir.Value], bounds: Bounds) -> ir.Value:
    """The value that level 255 stands for. `reduced` applies a reduction, given its name."""
    found, least = [reduced("ReduceMax")], _TINY
    if bounds.lowest is None:
        found.append(b.Neg(reduced("ReduceMin")))
    elif bounds.lowest:
        least = -bounds.lowest * (255 - bounds.zero) / bounds.zero
    if bounds.hidden_nan:  # ReduceMax may skip a NaN, which the mean keeps and Max hands on
        found.append(reduced("ReduceMean"))
    return b.Max(*found, least)


def _one_255th(b: Builder, scales: ir.Value) -> ir.Value:
    """A step that constant folding leaves: that of a tensor of ones, as even NaN ** 0 is.

    The scales cannot be the step of onnxruntime's fused product, since it would multiply the bias
    by them too.
    """
    return with_one_scale(b, b.Pow(scales, 0.0)).step

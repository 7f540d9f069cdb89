"""The QuantizeLinear and DequantizeLinear pairs of a graph that came with its own scales.

A pair may have a Clip of the integers between its nodes, for a range such as 0 to 127.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q

TIE_TOLERANCE = 1 / 16
"""A value this near to halfway, in steps, may be rounded either way.

That is far more than fp32's own rounding, because an integer kernel also rounds its bias.
"""
LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


class Grid(NamedTuple):
    """The constant scale and zero point of a QuantizeLinear or a DequantizeLinear."""

    scale: np.ndarray
    zero_point: np.ndarray

    @classmethod
    def of(cls, node: ir.Node | None) -> Grid | None:
        if node is None:
            return None
        scale, zero_point = (q.small_weight(q.optional(node, index)) for index in (1, 2))
        return None if scale is None or zero_point is None else cls(scale, zero_point)

    @classmethod
    def per_tensor(cls, node: ir.Node | None) -> Grid | None:
        grid = cls.of(node)
        return grid if grid is not None and grid.scale.ndim == 0 else None

    def equals(self, other: Grid | None) -> bool:
        if other is None or self.zero_point.dtype != other.zero_point.dtype:
            return False
        return all(map(np.array_equal, self, other))


def integer_range(integers: ir.Value) -> tuple[int, int]:
    """Return the bounds of a quantized tensor, from its type and from any Clip that made it."""
    assert integers.dtype is not None
    low, high = int(integers.dtype.min), int(integers.dtype.max)
    while (clip := q.made_by(integers, "Clip")) is not None:
        least, most = (q.scalar(q.optional(clip, index)) for index in (1, 2))
        low = low if least is None else max(low, int(least))
        high = high if most is None else min(high, int(most))
        integers = q.operand(clip, 0)
    return low, high


def quantized_weight(value: ir.Value | None) -> ir.Node | None:
    """Return the DequantizeLinear that makes this value from stored integers."""
    node = q.made_by(value, "DequantizeLinear")
    return node if node is not None and q.stored(node.inputs[0]) is not None else None


def has_integer_layers(model: ir.Model) -> bool:
    """Tell whether the graph has quantized weights, and quantizes activations too."""
    nodes = list(q.all_nodes(model.graph))
    has_weights = any(quantized_weight(node.outputs[0]) for node in nodes)
    return has_weights and any(q.kind(node) == "QuantizeLinear" for node in nodes)

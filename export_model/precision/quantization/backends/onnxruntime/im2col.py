"""A convolution's input as a matrix with a row for each window (im2col).

The convolution is then one MatMulInteger, whose sums have 32 bits. QLinearConv would round them
to 8 bits in a range fixed beforehand, and so clip large inputs and round small ones to zero.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, Size, typed_like

_END = 2**62


def im2col(
    b: Builder, x: ir.Value, zero_point: ir.Value, conv: ir.Node, weight_shape: Sequence[int]
) -> ir.Value:
    """Gather channels-last `x` into [batch, *positions, kernel positions * channels]."""
    _, channels, *kernel = weight_shape
    axes, ones = list(range(len(kernel))), [1] * len(kernel)
    strides, dilations = (list(q.attr(conv, name, ones)) for name in ("strides", "dilations"))
    reach = [gap * (size - 1) for gap, size in zip(dilations, kernel, strict=True)]
    sizes = [b.size(x, axis + 1) for axis in axes]
    before, after = _pads(b, conv, sizes, reach, strides)
    if any(not isinstance(pad, int) or pad for pad in (*before, *after)):
        x = b.Pad(x, b.vector(0, *before, 0, 0, *after, 0), zero_point)
    padded = [_sum(b, *each) for each in zip(sizes, before, after, strict=True)]
    starts = _starts(b, [b.size(x, 0), *padded], [0, *reach], [1, *strides])
    first, *others = (gap * i.ravel() for gap, i in zip(dilations, np.indices(kernel), strict=True))
    offsets = b.const(first)
    for size, inner in zip(padded[1:], others, strict=True):
        offsets = b.Add(b.Mul(offsets, b.vector(size)), inner)
    gathered = b.Gather(b.Flatten(x, axis=-1), b.Add(b.Unsqueeze(starts, [-1]), offsets))
    rows = b.Reshape(gathered, [0] * (len(axes) + 1) + [channels * math.prod(kernel)])
    batch, _, *positions = q.dims(conv.outputs[0]) or [None] * len(weight_shape)
    return typed_like(rows, x, [batch, *positions, channels * math.prod(kernel)])


def _starts(b: Builder, sizes: list[Size], reach: list[int], strides: list[int]) -> ir.Value:
    """Emit where each window starts, among the flattened positions of a tensor of these sizes."""
    indices = b.cast(b.arange(functools.reduce(b.Mul, map(b.vector, sizes))), ir.DataType.INT32)
    grid, axes = b.Reshape(indices, b.vector(*sizes), allowzero=1), list(range(len(sizes)))
    starts = b.Slice(grid, [0] * len(sizes), [-each or _END for each in reach], axes, strides)
    # Constant folding stops at a Cast that widens, so a static graph's file holds only the starts.
    return b.cast(starts, q.INT64)


def _pads(
    b: Builder, conv: ir.Node, sizes: list[Size], reach: list[int], strides: list[int]
) -> tuple[Sequence[Size], Sequence[Size]]:
    automatic = q.attr(conv, "auto_pad", "NOTSET")
    if not automatic.startswith("SAME"):
        pads = q.attr(conv, "pads", [0] * 2 * len(sizes))
        return pads[: len(sizes)], pads[len(sizes) :]
    totals = [
        b.Max(b.Sub(b.vector(wide), b.Mod(b.vector(_sum(b, size, -1)), stride)), 0)
        for size, wide, stride in zip(sizes, reach, strides, strict=True)
    ]
    smaller = [b.Div(total, 2) for total in totals]
    larger = [b.Sub(total, half) for total, half in zip(totals, smaller, strict=True)]
    return (smaller, larger) if automatic == "SAME_UPPER" else (larger, smaller)


def _sum(b: Builder, *sizes: Size) -> Size:
    fixed = sum(size for size in sizes if isinstance(size, int))
    computed = [size for size in sizes if not isinstance(size, int)]
    return functools.reduce(b.Add, computed, b.vector(fixed)) if computed else fixed

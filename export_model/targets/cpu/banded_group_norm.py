"""Work through a large channels-last group norm, and the SiLU after it, a few rows at a time.

Written as whole-tensor ops, it passes through memory seven times. In bands that stay in cache, it
reads the tensor twice and writes it once. It does not fire on tensors that fit in cache anyway.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.graph.whole_ops import GROUP_NORM
from export_model.passes.lowering.group_norm import channel_count, group_mean
from export_model.samples.axes import Shapes
from export_model.targets.target import FormsPass

_ROWS = 8
_SMALLEST = 4 << 20
"""The number of elements from which bands pay."""


def choose_bands(model: ir.Model, shapes: Shapes) -> dict[str, int]:
    """The rows to a band, by node name. `shapes` has each tensor's shape at the natural size."""
    return {
        q.name_of(node): _ROWS
        for node in model.graph.all_nodes()
        if q.kind(node) == GROUP_NORM
        and math.prod(shapes.get(q.name_of(node.outputs[0]), ())) >= _SMALLEST
    }


class BandGroupNorms(FormsPass):
    name = "banded-group-norm"

    def rewrite(self, node: ir.Node) -> bool:
        rows = self._forms.get(q.name_of(node))
        if rows is None or q.kind(node) != GROUP_NORM or not q.attr(node, "channels_last"):
            return False
        _band(node, rows)
        return True


def _row_statistics(b: Builder, rows: ir.Value) -> list[ir.Value]:
    mean = b.ReduceMean(rows, [1])
    centred = b.Sub(rows, mean)
    return [mean, b.ReduceMean(b.Mul(centred, centred), [1])]


def _band(node: ir.Node, most_rows: int) -> None:
    b, (x, gamma, beta), channels = Builder(node), q.operands(node), channel_count(node)
    grouping, silu = (q.attr(node, "groups"), channels), q.silu_of(node.outputs[0])
    batch, height, width = (b.vector(b.size(x, axis)) for axis in range(3))
    rows = b.Where(b.Equal(b.Mod(height, most_rows), 0), b.vector(most_rows), b.vector(1))
    count = b.Mul(batch, b.Div(height, rows))
    # Scan needs a band to work on, so an empty batch becomes one band of no rows.
    scanned = b.Max(count, 1)
    shape = b.vector(scanned, b.Mul(rows, b.Min(count, 1)), width, channels)
    bands = b.Reshape(x, shape, allowzero=1)
    bands.shape = ir.Shape([None, None, None, channels])
    by_row = b.vector(batch, height, 1, channels)
    row_mean, row_variance = (
        b.Reshape(each, by_row, allowzero=1) for each in b.scan(_row_statistics, bands)
    )
    mean = group_mean(b, row_mean, *grouping)
    between = b.Sub(row_mean, mean)
    variance = group_mean(b, b.Add(row_variance, b.Mul(between, between)), *grouping)
    scale = b.Div(gamma, b.Sqrt(b.Add(variance, float(q.attr(node, "epsilon")))))
    repeats = b.vector(1, b.Div(height, rows), 1, 1)
    factors = [
        b.Pad(
            b.Reshape(b.Expand(each, repeats), [-1, channels]),
            b.vector(0, 0, b.Sub(scanned, count), 0),
        )
        for each in (scale, b.Sub(beta, b.Mul(mean, scale)))
    ]

    def apply(b: Builder, band: ir.Value, scale: ir.Value, shift: ir.Value) -> list[ir.Value]:
        y = b.Add(b.Mul(band, scale), shift)
        return [y if silu is None else b.Mul(y, b.Sigmoid(y))]

    (result,) = b.scan(apply, bands, *factors)
    replace(
        silu or node.outputs[0],
        b.Reshape(result, b.vector(batch, height, width, channels), allowzero=1),
    )

"""Work through a large channels-last group norm, and the SiLU after it, a few rows at a time.

Written as whole-tensor ops, it passes through memory seven times. In bands that stay in cache, it
reads the tensor twice and writes it once. It does not fire on tensors that fit in cache anyway.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from export_model.analysis.shapes import Shapes, at_sizes, concrete_shapes
from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.graph.whole_ops import GROUP_NORM
from export_model.passes.base import Pass
from export_model.passes.lowering.group_norm import channel_count, group_mean

_ROWS = 8


class BandGroupNorms(Pass):
    name = "banded-group-norm"

    def __init__(self, natural: Shapes, smallest: int = 4 << 20) -> None:
        """`smallest` is the number of elements from which bands pay."""
        super().__init__()
        self._natural, self._smallest = natural, smallest

    def run(self, model: ir.Model) -> bool:
        norms = [
            n
            for n in model.graph.all_nodes()
            if q.kind(n) == GROUP_NORM and q.attr(n, "channels_last")
        ]
        shapes = concrete_shapes(at_sizes(model, self._natural)) if norms else {}
        large = [
            n for n in norms if math.prod(shapes.get(q.name_of(n.outputs[0]), ())) >= self._smallest
        ]
        for node in large:
            _band(node)
        return bool(large)


def _row_statistics(b: Builder, rows: ir.Value) -> list[ir.Value]:
    mean = b.ReduceMean(rows, [1])
    centred = b.Sub(rows, mean)
    return [mean, b.ReduceMean(b.Mul(centred, centred), [1])]


def _band(node: ir.Node) -> None:
    b, (x, gamma, beta), channels = Builder(node), q.operands(node), channel_count(node)
    grouping, silu = (q.attr(node, "groups"), channels), q.silu_of(node.outputs[0])
    batch, height, width = (b.vector(b.size(x, axis)) for axis in range(3))
    rows = b.Where(b.Equal(b.Mod(height, _ROWS), 0), b.vector(_ROWS), b.vector(1))
    bands = b.Reshape(x, b.vector(-1, rows, width, channels))
    bands.shape = ir.Shape([None, None, None, channels])
    by_row = b.vector(batch, -1, 1, channels)
    row_mean, row_variance = (b.Reshape(each, by_row) for each in b.scan(_row_statistics, bands))
    mean = group_mean(b, row_mean, *grouping)
    between = b.Sub(row_mean, mean)
    variance = group_mean(b, b.Add(row_variance, b.Mul(between, between)), *grouping)
    scale = b.Div(gamma, b.Sqrt(b.Add(variance, float(q.attr(node, "epsilon")))))
    repeats = b.vector(1, b.Div(height, rows), 1, 1)
    factors = [
        b.Reshape(b.Expand(each, repeats), [-1, channels])
        for each in (scale, b.Sub(beta, b.Mul(mean, scale)))
    ]

    def apply(b: Builder, band: ir.Value, scale: ir.Value, shift: ir.Value) -> list[ir.Value]:
        y = b.Add(b.Mul(band, scale), shift)
        return [y if silu is None else b.Mul(y, b.Sigmoid(y))]

    (result,) = b.scan(apply, bands, *factors)
    replace(silu or node.outputs[0], b.Reshape(result, b.vector(batch, height, width, channels)))

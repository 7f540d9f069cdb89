"""What calibration learns about each channel of a layer's input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from export_model.execution.reference_cpu import evaluate, in_standard_ops
from export_model.graph import query as q
from export_model.graph.builder import Builder, begin_edit, end_edit
from export_model.precision.quantization.layers import Layer, Site
from export_model.shapes.arrays import Arrays


class Statistics(NamedTuple):
    """Each is [observations, channels]. One observation is one site on one sample."""

    high: np.ndarray
    low: np.ndarray
    mean: np.ndarray
    power: np.ndarray

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(each).all() for each in self)

    @property
    def varies(self) -> bool:
        """If not, the samples were constants, which say nothing about the channels' ranges."""
        return bool((self.high > self.low).any() or np.ptp(self.high, 0).any())

    @property
    def extent(self) -> np.ndarray:
        return np.asarray(np.maximum(self.high, -self.low).max(0))


def gather_statistics(
    model: ir.Model, layers: Sequence[Layer], samples: Sequence[Arrays]
) -> dict[Layer, Statistics]:
    """For each of the layers that has an integer form."""
    layers = [layer for layer in layers if layer.integer_forms()]
    if not layers:
        return {}
    copy = model.clone()
    begin_edit(copy)
    nodes = {node.name: node for node in copy.graph}
    inputs: dict[tuple[ir.Value, bool], ir.Value] = {}
    names: dict[Site, ir.Value] = {}
    for site in (site for layer in layers for site in layer.products):
        node = nodes[site.name]
        source = q.operand(node, 0), node.op_type == "Conv"
        if source not in inputs:
            inputs[source] = _summary(Builder(node), *source, site.weight.inputs)
        names[site] = inputs[source]
    copy.graph.outputs.clear()
    copy.graph.outputs.extend(dict.fromkeys(names.values()))
    end_edit(copy)
    runs = evaluate(in_standard_ops(copy), samples)

    def merged(layer: Layer) -> Statistics:
        seen = [run[q.name_of(names[site])] for site in layer.products for run in runs]
        return Statistics(*np.stack(seen, axis=1))

    return {layer: merged(layer) for layer in layers}


def _summary(b: Builder, x: ir.Value, first: bool, channels: int) -> ir.Value:
    """[statistics, channels]. With `first`, the channels are on axis 1, and else last."""
    x = b.Reshape(x, [0, channels, -1] if first else [-1, channels])
    parts = [("ReduceMax", x), ("ReduceMin", x), ("ReduceMean", x), ("ReduceMean", b.Mul(x, x))]
    rows = (b.op(op, b.op(op, each, [2], keepdims=0) if first else each, [0]) for op, each in parts)
    return b.Concat(*rows, axis=0)

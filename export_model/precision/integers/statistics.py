"""What calibration learns about each channel of a layer's input and output."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, begin_edit, end_edit
from export_model.precision.integers.layers import Kind, Layer, Site
from export_model.samples.arrays import Arrays
from export_model.sessions.reference_cpu import evaluate, in_standard_ops


class Statistics(NamedTuple):
    """Each is [observations, channels]. One observation is one site on one sample."""

    high: np.ndarray
    low: np.ndarray
    mean: np.ndarray
    power: np.ndarray
    reach: dict[str, np.ndarray]
    """For a convolution, by weight: each output channel's largest magnitude, without its bias."""

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(each).all() for each in (*self[:4], *self.reach.values()))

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
    names: dict[Site, list[ir.Value]] = {}
    for site in (site for layer in layers for site in layer.products):
        node = nodes[site.name]
        source = q.operand(node, 0), node.op_type == "Conv"
        if source not in inputs:
            inputs[source] = _summary(Builder(node), *source, site.weight.inputs)
        names[site] = [inputs[source]]
        if site.kind == Kind.CONVOLUTION:
            b = Builder(node, after=True)
            names[site].append(_summary(b, node.outputs[0], True, site.weight.outputs, False))
    copy.graph.outputs.clear()
    copy.graph.outputs.extend(dict.fromkeys(value for each in names.values() for value in each))
    end_edit(copy)
    runs = evaluate(in_standard_ops(copy), samples)

    def merged(layer: Layer) -> Statistics:
        seen = np.stack(
            [run[q.name_of(names[s][0])] for s in layer.products for run in runs], axis=1
        )
        reach: dict[str, np.ndarray] = {}
        for site in layer.sites if layer.kind == Kind.CONVOLUTION else ():
            ends = np.concatenate([run[q.name_of(names[site][1])] for run in runs]) - site.bias()
            reach[site.weight.name] = np.maximum(abs(ends).max(0), reach.get(site.weight.name, 0))
        return Statistics(seen[0], seen[1], seen[2], seen[3], reach)

    return {layer: merged(layer) for layer in layers}


def _summary(b: Builder, x: ir.Value, first: bool, channels: int, moments: bool = True) -> ir.Value:
    """[statistics, channels]. With `first`, the channels are on axis 1, and else last."""
    x = b.Reshape(x, [0, channels, -1] if first else [-1, channels])
    parts = [("ReduceMax", x), ("ReduceMin", x)]
    parts += [("ReduceMean", x), ("ReduceMean", b.Mul(x, x))] if moments else []
    rows = (b.op(op, b.op(op, each, [2], keepdims=0) if first else each, [0]) for op, each in parts)
    return b.Concat(*rows, axis=0)

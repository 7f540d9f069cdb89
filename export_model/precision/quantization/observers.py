"""Per-channel observers of each layer's input, run on the calibration samples."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from export_model import progress
from export_model.execution.reference_cpu import evaluate, in_standard_ops
from export_model.graph import query as q
from export_model.graph.builder import Builder, begin_edit, end_edit
from export_model.precision.quantization.layers import Layer, LayerNode
from export_model.shapes.arrays import Arrays

_INACTIVE = 1 / 16
"""Relative to the 90th percentile, which stays large even if most channels are inactive."""


class ChannelStatistics(NamedTuple):
    """Each array is [observations, channels]. An observation is one node on one sample."""

    max: np.ndarray
    min: np.ndarray
    mean: np.ndarray
    mean_square: np.ndarray

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(array).all() for array in self)

    @property
    def varies(self) -> bool:
        """False if the samples were constants, which say nothing about the channels' ranges."""
        return bool((self.max > self.min).any() or np.ptp(self.max, 0).any())

    @property
    def max_abs(self) -> np.ndarray:
        return np.asarray(np.maximum(self.max, -self.min).max(0))


def are_inactive(magnitudes: np.ndarray) -> np.ndarray:
    """Mark the channels that were so small in calibration that their statistics mean nothing."""
    nonzero = magnitudes[magnitudes > 0]
    return np.asarray(magnitudes <= _INACTIVE * (np.quantile(nonzero, 0.9) if nonzero.size else 0))


def collect_statistics(
    model: ir.Model, layers: Sequence[Layer], samples: Sequence[Arrays]
) -> dict[Layer, ChannelStatistics]:
    """Observe the input of each layer that can be computed on integers."""
    layers = [layer for layer in layers if layer.can_be_integer]
    if not layers:
        return {}
    progress.stage("Calibrating", len(samples))
    copy = model.clone()
    begin_edit(copy)
    copies = {node.name: node for node in copy.graph}
    by_input: dict[tuple[ir.Value, bool], ir.Value] = {}
    observers: dict[LayerNode, ir.Value] = {}
    for member in (member for layer in layers for member in layer.computing):
        node = copies[member.name]
        key = q.operand(node, 0), member.is_conv
        if key not in by_input:
            by_input[key] = _observer(Builder(node), *key, member.weight.inputs)
        observers[member] = by_input[key]
    copy.graph.outputs.clear()
    copy.graph.outputs.extend(by_input.values())
    end_edit(copy)
    runs = evaluate(in_standard_ops(copy), samples, counted=True)

    def merged(layer: Layer) -> ChannelStatistics:
        rows = [run[q.name_of(observers[member])] for member in layer.computing for run in runs]
        return ChannelStatistics(*np.stack(rows, axis=1))

    return {layer: merged(layer) for layer in layers}


def _observer(b: Builder, x: ir.Value, channels_first: bool, channels: int) -> ir.Value:
    """Reduce `x` to [statistics, channels]."""
    x = b.Reshape(x, [0, channels, -1] if channels_first else [-1, channels])
    parts = [("ReduceMax", x), ("ReduceMin", x), ("ReduceMean", x), ("ReduceMean", b.Mul(x, x))]
    if channels_first:
        parts = [(op, b.op(op, value, [2], keepdims=0)) for op, value in parts]
    return b.Concat(*(b.op(op, value, [0]) for op, value in parts), axis=0)

"""Per-channel observers of each layer's input, run on the calibration samples."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from export_model.execution.reference_cpu import in_standard_ops
from export_model.graph import query as q
from export_model.graph.analysis.bodies import Bodies
from export_model.graph.builder import Builder, begin_edit, end_edit
from export_model.precision.quantization.layers import Layer
from export_model.validation.metrics.padding import PaddingFilter

_INACTIVE = 1 / 16
"""Relative to the 90th percentile, which stays large even if most channels are inactive."""
_ENOUGH_PIXELS = 2048
"""Of one sample, for a convolution's Hessian."""


class ChannelStatistics(NamedTuple):
    """Each array is [observations, channels]. An observation is one node on one sample."""

    max: np.ndarray
    min: np.ndarray
    mean: np.ndarray
    mean_square: np.ndarray

    def without_empty(self) -> ChannelStatistics:
        """Drop the observations of no values, as in a branch that the sample did not take."""
        has_values = ~(self.max < self.min).all(1)
        return ChannelStatistics(*(array[has_values] for array in self))

    @property
    def is_finite(self) -> bool:
        return self.max.size > 0 and all(np.isfinite(array).all() for array in self)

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


class ObservedGraph(NamedTuple):
    """A graph whose outputs are its layers' statistics, and some layers' inputs."""

    model: ir.Model
    statistics: dict[Layer, list[str]]
    """For each of a layer's nodes, the output that has its input's [statistics, channels]."""
    rows: dict[Layer, list[str]]
    """For each distinct input of a layer, the output that has it as [rows, channels]."""
    padding: PaddingFilter


def with_observers(
    model: ir.Model, layers: Sequence[Layer], with_rows: Container[Layer], judges_padding: bool
) -> ObservedGraph:
    """Return a copy in standard ops that observes these layers, and computes nothing else."""
    copy = model.clone()
    begin_edit(copy)
    copies, bodies = {node.name: node for node in q.all_nodes(copy.graph)}, Bodies(copy)
    padding = PaddingFilter(copy.graph, judges_padding)
    by_input: dict[tuple[ir.Value, bool, ir.Graph], ir.Value] = {}
    statistics: dict[Layer, list[ir.Value]] = {layer: [] for layer in layers}
    rows: dict[Layer, dict[ir.Value, ir.Value]] = {layer: {} for layer in layers}
    for layer in layers:
        for member in layer.computing:
            b, x = Builder(copies[member.name]), q.operand(copies[member.name], 0)
            real = x if member.is_conv else padding.real_tokens(b, x)
            key = x, member.is_conv, b.graph
            if key not in by_input:
                by_input[key] = _observer(b, real, member.is_conv, layer.inputs)
                if b.graph is not copy.graph:
                    by_input[key] = _in_main_graph(bodies, by_input[key], layer.inputs)
            statistics[layer].append(by_input[key])
            if layer in with_rows and x not in rows[layer]:
                moved = _some_pixels(b, x, layer.inputs) if member.is_conv else real
                rows[layer][x] = b.Reshape(moved, [-1, layer.inputs])
    copy.graph.outputs.clear()
    copy.graph.outputs.extend([*by_input.values(), *(x for y in rows.values() for x in y.values())])
    end_edit(copy)
    return ObservedGraph(
        in_standard_ops(copy),
        {layer: list(map(q.name_of, statistics[layer])) for layer in layers},
        {layer: list(map(q.name_of, rows[layer].values())) for layer in layers},
        padding,
    )


def _observer(b: Builder, x: ir.Value, channels_first: bool, channels: int) -> ir.Value:
    """Reduce `x` to [statistics, channels]."""
    x = _flat_pixels(b, x, channels) if channels_first else b.Reshape(x, [-1, channels])
    parts = [("ReduceMax", x), ("ReduceMin", x), ("ReduceMean", x), ("ReduceMean", b.Mul(x, x))]
    if channels_first:
        parts = [(op, b.op(op, value, [2], keepdims=0)) for op, value in parts]
    return b.Concat(*(b.op(op, value, [0]) for op, value in parts), axis=0)


def _flat_pixels(b: Builder, x: ir.Value, channels: int) -> ir.Value:
    """Return [batch, channels, pixels]. The batch may be empty, as a detector's boxes may be."""
    return b.Reshape(x, b.vector(-1, channels, b.ReduceProd(b.Shape(x, start=2))))


def _some_pixels(b: Builder, x: ir.Value, channels: int) -> ir.Value:
    """Return [batch, pixels, channels]. An odd step reaches every column of an even width."""
    flat = _flat_pixels(b, x, channels)
    pixels = b.Div(b.Size(flat), channels)
    step = b.Add(b.Mul(b.Div(pixels, 2 * _ENOUGH_PIXELS), 2), 1)
    some = b.Slice(flat, [0], [2**62], [2], b.Reshape(step, [1]))
    return b.Transpose(some, perm=(0, 2, 1))


def _in_main_graph(bodies: Bodies, statistics: ir.Value, channels: int) -> ir.Value:
    """Merge a body's [statistics, channels] over its runs. With no run, max is below min."""
    b, signs = Builder.following(statistics), np.array([[1], [-1]], np.float32)
    extremes = b.Reshape(b.Mul(b.Slice(statistics, [0], [2]), signs), [-1])
    sums = b.Pad(b.Slice(statistics, [2], [4]), [0, 0, 1, 0], 1.0)  # a row of ones counts the runs
    sums = b.Reshape(sums, [-1])
    extremes = bodies.carry_out(extremes, 2 * channels, "ReduceMax")
    sums = bodies.carry_out(sums, 3 * channels, "ReduceSum")
    b = Builder.at_end(bodies.main_graph, "statistics")
    sums = b.Reshape(sums, [3, channels])
    means = b.Div(b.Slice(sums, [0], [2]), b.Slice(sums, [2], [3]))
    return b.Concat(b.Mul(b.Reshape(extremes, [2, channels]), signs), means, axis=0)

"""Decompose group normalization into standard ops.

Channels first, it is an InstanceNormalization over the groups. The standard GroupNormalization op
has no CPU or CUDA kernel, and its expansion loses the variance of data that has a large mean.

Channels last, the statistics are reduced row by row, so that no Transpose is needed. The variance
is that of centred data.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.graph.composite_ops import GROUP_NORM
from export_model.passes.base import NodePass


def _channels_first(b: Builder, node: ir.Node) -> ir.Value:
    x, gamma, beta = q.operands(node)
    groups, epsilon = q.attr(node, "groups"), q.attr(node, "epsilon")
    ones, zeros = b.const(np.ones(groups), x.dtype), b.const(np.zeros(groups), x.dtype)
    normal = b.InstanceNormalization(b.Reshape(x, [0, groups, -1]), ones, zeros, epsilon=epsilon)
    normal = b.Reshape(normal, b.Shape(x))
    normal.shape = x.shape.copy() if x.shape is not None else None
    column = [-1] + [1] * ((q.rank(x) or 2) - 2)
    return b.Add(b.Mul(normal, b.Reshape(gamma, column)), b.Reshape(beta, column))


def moments(b: Builder, x: ir.Value, axes: Sequence[int] = (-1,)) -> tuple[ir.Value, ir.Value]:
    """Emit the mean and the mean square of an fp32 tensor, summed in float64.

    That imitates a GPU, whose tree of sums loses far less than the CPU's long running sums.
    """
    wide = b.cast(x, ir.DataType.DOUBLE)
    mean, square = (b.ReduceMean(each, list(axes)) for each in (wide, b.Mul(wide, wide)))
    return b.cast(mean, q.FLOAT), b.cast(square, q.FLOAT)


def group_mean(b: Builder, per_channel: ir.Value, groups: int, channels: int) -> ir.Value:
    """For [batch, 1, 1, channels]: in each channel, the mean of its group."""
    size = channels // groups
    means = b.ReduceMean(b.Reshape(per_channel, [0, 1, groups, size]), [3], keepdims=0)
    return b.Gather(means, np.arange(channels)[None] // size, axis=2)


def channel_count(node: ir.Node) -> int:
    return (q.static_shape(q.operand(node, 1)) or (0,))[0]


def _channels_last(b: Builder, node: ir.Node) -> ir.Value:
    x, gamma, beta = q.operands(node)
    grouping = q.attr(node, "groups"), channel_count(node)

    def mean_of(value: ir.Value) -> ir.Value:
        return group_mean(b, b.ReduceMean(b.ReduceMean(value, [2]), [1]), *grouping)

    centred = b.Sub(x, mean_of(x))
    variance = mean_of(b.Mul(centred, centred))
    scale = b.Div(gamma, b.Sqrt(b.Add(variance, float(q.attr(node, "epsilon")))))
    return b.Add(b.Mul(centred, scale), beta)


class LowerGroupNorm(NodePass):
    name = "lower-group-norm"
    required = True

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) != GROUP_NORM:
            return False
        lower = _channels_last if q.attr(node, "channels_last", 0) else _channels_first
        replace(node.outputs[0], lower(Builder(node), node))
        return True

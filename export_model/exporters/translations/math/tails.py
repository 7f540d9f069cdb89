"""Functions whose tails need a small relative error, and not only a small absolute one.

onnxruntime's Sigmoid and Tanh are right to about 1e-7, and Sigmoid is 0 from -18 down. That is
enough for an activation, so they are replaced only where a logarithm, a division or a root follows.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from export_model.exporters.translations.deferred import constant_scalar, input_type, lowers
from export_model.exporters.translations.tables import aten, decomposes, prims
from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.builder import Builder

_KEEPING_SMALL = (
    ops.MOVEMENT
    | ops.names("Abs Cast Clip CumSum Div Max Min Mul Neg SequenceAt SplitToSequence TopK Where")
    | ops.names("ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum")
    | {"export_model.RunningCall"}
)
_ERFCX_SERIES = (
    *(0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807),
    *(-0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223),
)
"""From Numerical Recipes, highest power first. The relative error is below 1.2e-7."""


def _downstream_uses(start: ir.Value, through_sums: bool) -> list[tuple[ir.Node, int]]:
    """Return each use of the value, or of a later value that is small wherever this one is.

    A sum with another tensor, or a square, is followed only with `through_sums`: every norm after
    a gate has both before its division.
    """

    def keeps_small(node: ir.Node, value: ir.Value) -> bool:
        kind = q.kind(node)
        if kind in ("Add", "Sub"):
            return through_sums or constant_scalar(q.other_operand(node, value)) is not None
        if kind in ("Pow", "Sqrt") or (kind == "Mul" and len(set(node.inputs)) == 1):
            return through_sums
        return kind in _KEEPING_SMALL

    def results(value: ir.Value) -> list[ir.Value]:
        nodes = (node for node in value.consumers() if keeps_small(node, value))
        return [
            x for node in nodes for x in node.outputs if node.op_type != "TopK" or not x.index()
        ]

    return [use for value in q.reachable([start], results) for use in value.uses()]


def _reaches_logarithm(value: ir.Value) -> bool:
    return any(q.kind(node) == "Log" for node, _ in _downstream_uses(value, through_sums=True))


def _reaches_divisor_or_root(value: ir.Value) -> bool:
    return any(
        (q.kind(node), index) in (("Div", 1), ("Reciprocal", 0), ("Sqrt", 0))
        or (q.kind(node) == "Pow" and (constant_scalar(q.operand(node, 1)) or 0) < 1)
        for node, index in _downstream_uses(value, through_sums=False)
    )


@lowers("Sigmoid")
def _sigmoid(b: Builder, node: ir.Node) -> ir.Value | None:
    x, result, dtype = q.operand(node, 0), node.outputs[0], input_type(node)
    gate = q.only_reader(result, "Mul")
    if dtype is None or (gate is not None and x in gate.inputs):  # SiLU
        return None
    is_float64 = dtype == ir.DataType.DOUBLE
    if is_float64 or _reaches_logarithm(result) or _reaches_divisor_or_root(result):
        one = b.const(1, dtype)
        return b.Div(one, b.Add(b.Exp(b.Neg(x)), one))
    return None


@lowers("Tanh")
def _tanh(b: Builder, node: ir.Node) -> ir.Value | None:
    """Compute in float64 before a logarithm: in `log(1 - tanh(x) ** 2)`, the last bit counts."""
    if node.outputs[0].dtype != q.FLOAT or not _reaches_logarithm(node.outputs[0]):
        return None
    return b.cast(b.Tanh(b.cast(q.operand(node, 0), ir.DataType.DOUBLE)), q.FLOAT)


def _erfcx_of_positive(magnitude: Tensor) -> Tensor:
    """Return `exp(x ** 2) * erfc(x)`, for x from 0 up."""
    t = 1 / (1 + magnitude / 2)
    series: Any = _ERFCX_SERIES[0]
    for coefficient in _ERFCX_SERIES[1:]:
        series = t * series + coefficient
    return t * series.exp()


@decomposes(aten.erfc.default, aten.special_erfc.default, prims.erfc.default)
def erfc(x: Tensor) -> Tensor:
    """Use a series for the tail, since `1 - erf(x)` is 0 from 4 up."""
    if x.dtype != torch.float32:
        return NotImplemented
    tail = (-x * x).exp() * _erfcx_of_positive(x.abs())
    return torch.where(x < 0.5, 1 - x.erf(), tail)


@decomposes(aten.special_erfcx.default, prims.erfcx.default)
def erfcx(x: Tensor) -> Tensor:
    if x.dtype != torch.float32:
        return NotImplemented
    tail = _erfcx_of_positive(x.abs())
    return torch.where(x < 0, 2 * (x * x).exp() - tail, tail)


@decomposes(aten.special_log_ndtr.default)
def log_ndtr(x: Tensor) -> Tensor:
    if x.dtype != torch.float32:
        return NotImplemented
    tail, exponent = _erfcx_of_positive(x.abs() * math.sqrt(0.5)) / 2, -x * x / 2
    return torch.where(x < 0, tail.log() + exponent, (-tail * exponent.exp()).log1p())


def _log_add_exp(x: Tensor, y: Tensor, log_of_base: float) -> Tensor:
    """Work from the difference, since a power could overflow. Equal infinities differ by NaN."""
    gap = torch.where(x == y, 0, (x - y).abs())
    return torch.maximum(x, y) + (gap * -log_of_base).exp().log1p() / log_of_base


decomposes(aten.logaddexp.default)(functools.partial(_log_add_exp, log_of_base=1.0))
decomposes(aten.logaddexp2.default)(functools.partial(_log_add_exp, log_of_base=math.log(2)))

"""`cumprod`, `cummax`, `cummin` and `logcumsumexp`, as parallel prefix scans.

Each takes log2(n) steps, in which every element is combined with the one 1, 2, 4 and so on
places before it. They are unrolled for a static size, and are a Loop for a dynamic one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import onnx_ir as ir
import torch
from torch import Tensor

from export_model.exporters.translations.deferred import ceil_log2, lowers
from export_model.exporters.translations.shapes import along, at_least_1d, restore_rank
from export_model.exporters.translations.tables import (
    aten,
    composite,
    decomposes,
    define_op,
    translates,
)
from export_model.graph import query as q
from export_model.graph.builder import Builder
from export_model.graph.composite_ops import define


def _log_add_exp(b: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    # Two equal infinities differ by NaN.
    gap = b.Where(b.Equal(x, y), 0.0, b.Abs(b.Sub(x, y)))
    return b.Add(b.Max(x, y), b.Log(b.Add(b.Exp(b.Neg(gap)), 1.0)))


_SCANS: list[tuple[Callable[..., Tensor], Callable[..., ir.Value]]] = [
    (torch.cumprod, lambda b, x, y: b.Mul(x, y)),
    (lambda x, dim: x.cummax(dim).values, lambda b, x, y: b.Max(x, y)),
    (lambda x, dim: x.cummin(dim).values, lambda b, x, y: b.Min(x, y)),
    (torch.logcumsumexp, _log_add_exp),
]
"""For each kind of scan: the PyTorch function, and the ONNX ops that combine two values."""
_PRODUCT, _MAX, _MIN, _LOG_SUM = range(len(_SCANS))
_scan = define_op(
    "running(Tensor x, int axis, int kind) -> Tensor",
    lambda x, axis, kind: _SCANS[kind][0](x, axis).to(x.dtype),
    lambda x, axis, kind: x.new_empty(x.shape),
)


@translates(_scan)
def _emit_placeholder(x: ir.Value, axis: int, kind: int) -> ir.Value:
    return composite.RunningCall(x, axis=axis, kind=kind)


@lowers(define("RunningCall", "x", ints="axis kind"))
def _lower(b: Builder, node: ir.Node) -> ir.Value:
    x, axis, combine = q.operand(node, 0), q.attr(node, "axis"), _SCANS[q.attr(node, "kind")][1]
    positions = b.arange(b.size(x, axis))
    later_axes = list(range(1, (q.rank(x) or 0) - axis))

    def step(b: Builder, values: ir.Value, gap: ir.Value) -> list[ir.Value]:
        earlier = b.Gather(values, b.Max(b.Sub(positions, gap), 0), axis=axis)
        has_earlier = b.GreaterOrEqual(
            b.Unsqueeze(positions, later_axes) if later_axes else positions, gap
        )
        return [b.Where(has_earlier, combine(b, earlier, values), values), b.Add(gap, gap)]

    return b.Identity(b.repeat(ceil_log2(b, x, axis), step, x, b.const(1, q.INT64))[0])


def _scan_along(x: Tensor, dim: int, kind: int) -> Tensor:
    wide = at_least_1d(x if x.is_floating_point() else x.long())
    return restore_rank(_scan(wide, dim % wide.ndim, kind), x)


@decomposes(aten.cumprod.default)
def cumprod(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    result = _scan_along(x if dtype is None else x.to(dtype), dim, _PRODUCT)
    return result if dtype is None else result.to(dtype)


@decomposes(aten.logcumsumexp.default, aten._logcumsumexp.default)
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    return _scan_along(x, dim, _LOG_SUM)


def _cumulative_extreme(x: Tensor, dim: int, kind: int) -> tuple[Tensor, Tensor]:
    """Return the running extreme, and the index of the last element that set or equalled it."""
    values = _scan_along(x, dim, kind).to(x.dtype)
    is_extreme = at_least_1d((x == values) | (x != x))
    positions = along(torch.arange(is_extreme.shape[dim]), dim, is_extreme.ndim)
    return values, restore_rank(_scan_along(positions * is_extreme, dim, _MAX), x)


decomposes(aten.cummax.default)(functools.partial(_cumulative_extreme, kind=_MAX))
decomposes(aten.cummin.default)(functools.partial(_cumulative_extreme, kind=_MIN))

"""`searchsorted` as a binary search in log2(n) steps, and the ops that are built on it."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from export_model.exporters.translations.deferred import ceil_log2, lowers
from export_model.exporters.translations.shapes import known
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

_search = define_op(
    "search(Tensor ordered, Tensor values, bool right) -> Tensor",
    lambda ordered, values, right: torch.searchsorted(ordered, values, right=right),
    lambda ordered, values, right: values.new_empty(values.shape, dtype=torch.int64),
)
"""`searchsorted`, on two tensors of one rank and one type."""


@translates(_search)
def _emit_placeholder(ordered: ir.Value, values: ir.Value, right: bool) -> ir.Value:
    return composite.SearchCall(ordered, values, right=int(right))


@lowers(define("SearchCall", "ordered values", ints="right"))
def _lower(b: Builder, node: ir.Node) -> ir.Value:
    ordered, values = q.operands(node)
    size, shape = b.Squeeze(b.vector(b.size(ordered, -1))), b.Shape(values)
    comparison = "Greater" if q.attr(node, "right") else "GreaterOrEqual"

    def step(b: Builder, low: ir.Value, high: ir.Value) -> list[ir.Value]:
        middle = b.Div(b.Add(low, high), 2)
        item = b.GatherElements(ordered, b.Min(middle, b.Sub(size, 1)), axis=-1)
        lower_half = b.Or(b.op(comparison, item, values), b.Equal(low, high))
        return [b.Where(lower_half, low, b.Add(middle, 1)), b.Where(lower_half, middle, high)]

    ends = b.Expand(b.const(0, q.INT64), shape), b.Expand(size, shape)
    return b.Identity(b.repeat(ceil_log2(b, ordered, -1, extra=1), step, *ends)[0])


@decomposes(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    ordered: Tensor,
    values: Tensor | float,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    dtype = torch.result_type(ordered, values)
    ordered = ordered if sorter is None else ordered.gather(-1, sorter)
    values = values if isinstance(values, Tensor) else torch.scalar_tensor(values, dtype=dtype)
    rows = values.reshape(values.numel()) if ordered.ndim == 1 else values
    wide = dtype if dtype.is_floating_point else torch.int64
    indices = _search(ordered.to(wide), rows.to(wide), right or side == "right")
    return indices.reshape(values.shape).to(torch.int32 if out_int32 else torch.int64)


@decomposes(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(values: Tensor | float, boundaries: Tensor, **options: Any) -> Tensor:
    return searchsorted(boundaries, values, **options)


@decomposes(aten.isin.Tensor_Tensor)
def isin(
    values: Tensor, members: Tensor, *, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    dtype = torch.result_type(values, members)
    members = members.reshape(members.numel()).to(dtype if dtype.is_floating_point else torch.int64)
    if not members.is_floating_point():
        ordered = members.sort().values
        return (searchsorted(ordered, values, right=True) > searchsorted(ordered, values)) ^ invert
    # NaN equals nothing, so it is sorted as infinity and then discounted.
    ordered = torch.where(members.isnan(), torch.inf, members).sort().values
    matches = searchsorted(ordered, values, right=True) - searchsorted(ordered, values)
    return (matches > (values == torch.inf) * members.isnan().sum()) ^ invert


def _bin_range(x: Tensor, low: Any, high: Any, margin: float) -> tuple[Tensor, Tensor]:
    """Return the range, by default the data's. An empty one grows by `margin` on each side."""
    if low is None and known(x.numel() == 0):
        low, high = 0, 1
    ends = (x.min(), x.max()) if low is None else (x.new_full((), low), x.new_full((), high))
    extra = margin * (ends[0] == ends[1]).to(x.dtype)
    return ends[0] - extra, ends[1] + extra


@decomposes(aten.histc.default)
def histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    x = x.reshape(x.numel())
    low, high = _bin_range(x, None if min == max else min, max, 1)
    inside = (x >= low) & (x <= high)
    positions = torch.where(inside, (x - low) * bins / (high - low), 0).long().clamp(max=bins - 1)
    return x.new_zeros(bins).scatter_add(0, positions, inside.to(x.dtype))


@decomposes(aten.histogram.bins_tensor, aten.histogram.bin_ct)
def histogram(
    x: Tensor,
    bins: Any = 100,
    *,
    range: list[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> tuple[Tensor, Tensor]:
    x = x.reshape(x.numel())
    if not isinstance(bins, Tensor):
        low, high = range or (None, None)
        bins = torch.linspace(*_bin_range(x, low, high, 0.5), bins + 1, dtype=x.dtype)
    weights = torch.ones_like(x) if weight is None else weight.reshape(x.shape)
    last = bins.shape[0] - 2  # this bin includes its right edge
    indices = (searchsorted(bins, x, right=True) - 1).clamp(min=0).clamp(max=last)
    inside = (x >= bins[0]) & (x <= bins[-1])
    counts = x.new_zeros(last + 1).scatter_add(0, indices, torch.where(inside, weights, 0))
    return counts / counts.sum() / (bins[1:] - bins[:-1]) if density else counts, bins.clone()

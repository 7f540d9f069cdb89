"""Order statistics, moments and distances."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from export_model.exporters.translations.math.reductions import axes_of
from export_model.exporters.translations.shapes import at_least_1d, restore_rank
from export_model.exporters.translations.tables import aten, decomposes, prims
from export_model.exporters.translations.tensor.searching import searchsorted

_Pair = tuple[Tensor, Tensor]


def _argsort(x: Tensor, dim: int) -> Tensor:
    """Return the indices of a stable sort, with NaN last."""
    if not x.is_floating_point():
        return x.long().argsort(dim)
    return x.nan_to_num(nan=math.inf, neginf=-math.inf).argsort(dim)


def _values_and_indices(x: Tensor, dim: int, index: Tensor, keepdim: bool) -> _Pair:
    """Return the values at `index`, which has size 1 along the axis, and that index."""
    values = at_least_1d(x).gather(dim, index)
    return (values, index) if keepdim and x.ndim else (values.squeeze(dim), index.squeeze(dim))


@decomposes(aten.sort.stable)
def sort(x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> _Pair:
    """Use the plain sort, since ONNX's TopK is stable in any case."""
    values, index = aten.sort.default(at_least_1d(x), dim, descending)
    return restore_rank(values, x), restore_rank(index, x)


@decomposes(aten.argsort.default, aten.argsort.stable)
def argsort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Tensor:
    return sort(x, stable=True, dim=dim, descending=descending)[1]


@decomposes(aten.topk.default)
def topk(x: Tensor, k: int, *_: object) -> Any:
    return NotImplemented if x.ndim else (x.clone(), x.new_zeros((), dtype=torch.int64))


@decomposes(aten.kthvalue.default)
def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> _Pair:
    index = _argsort(at_least_1d(x), dim).select(dim, k - 1).unsqueeze(dim)
    return _values_and_indices(x, dim, index, keepdim)


def _median(skips_nan: bool, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """Return the lower of the two middle values or, unless NaN is skipped, the first NaN."""
    if dim is None:
        return _median(skips_nan, x.flatten(), 0)[0]
    rows = at_least_1d(x)
    valid_count = (rows == rows).sum(dim, keepdim=True)
    position = (valid_count - 1).clamp(min=0) // 2
    if not skips_nan:
        position = torch.where(valid_count < rows.shape[dim], valid_count, position)
    return _values_and_indices(x, dim, _argsort(rows, dim).gather(dim, position), keepdim)


decomposes(aten.median.dim, aten.median.default)(functools.partial(_median, False))
decomposes(aten.nanmedian.dim, aten.nanmedian.default)(functools.partial(_median, True))


@decomposes(aten.mode.default)
def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> _Pair:
    """Return the smallest of the commonest values, and the index of its last occurrence."""
    rows = at_least_1d(x).movedim(dim, -1)
    order = _argsort(rows, -1)
    ordered = rows.gather(-1, order)
    run_lengths = torch.arange(rows.shape[-1]) - searchsorted(ordered, ordered)
    index = order.gather(-1, run_lengths.argmax(-1, keepdim=True))
    return _values_and_indices(x, dim, index.movedim(-1, dim), keepdim)


def _quantile(
    skips_nan: bool,
    x: Tensor,
    q: Any,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    q = q if isinstance(q, Tensor) else x.new_full((), q)
    rows = x.flatten() if dim is None else at_least_1d(x).movedim(dim, -1)
    ordered = rows.gather(-1, _argsort(rows, -1))
    valid_count = (rows == rows).sum(-1, keepdim=True)
    positions = at_least_1d(q) * (valid_count - 1).clamp(min=0)
    if not skips_nan:
        positions = torch.where(valid_count < rows.shape[-1], valid_count, positions)
    rounding = {"higher": torch.ceil, "nearest": torch.round}.get(interpolation, torch.floor)
    result = ordered.gather(-1, rounding(positions).long())
    if interpolation in ("linear", "midpoint"):
        weight = positions - positions.floor() if interpolation == "linear" else 0.5
        result = result + weight * (ordered.gather(-1, positions.ceil().long()) - result)
    result = result.movedim(-1, 0)
    if keepdim and x.ndim:
        kept = [1 if dim is None or axis == dim % x.ndim else n for axis, n in enumerate(x.shape)]
        result = result.reshape(result.shape[0], *kept)
    return result if q.ndim else result.squeeze(0)


decomposes(aten.quantile.default, aten.quantile.scalar)(functools.partial(_quantile, False))
decomposes(aten.nanquantile.default, aten.nanquantile.scalar)(functools.partial(_quantile, True))


@decomposes(aten.aminmax.default)
def aminmax(x: Tensor, *, dim: int | None = None, keepdim: bool = False) -> _Pair:
    return x.amin(axes_of(x, dim), keepdim), x.amax(axes_of(x, dim), keepdim)


@decomposes(prims.prod.default)
def prod(x: Tensor, dims: list[int], *, output_dtype: torch.dtype | None = None) -> Tensor:
    for dim in sorted(dims, reverse=True):
        x = x.prod(dim)
    return x.clone()


@decomposes(aten.var_mean.correction)
def var_mean(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> _Pair:
    """Compute the variance from centred data, with a count that stays dynamic."""
    rows = at_least_1d(x)
    axes, keepdim = axes_of(rows, dim), keepdim and x.ndim > 0
    centred = rows - rows.mean(axes, keepdim=True)
    count = x.new_full((), math.prod(rows.shape[axis] for axis in axes))
    degrees_of_freedom = (count - (1 if correction is None else correction)).clamp(min=0)
    return (centred * centred).sum(axes, keepdim) / degrees_of_freedom, rows.mean(axes, keepdim)


@decomposes(aten.var.correction)
def var(x: Tensor, dim: Any = None, **options: Any) -> Tensor:
    return var_mean(x, dim, **options)[0]


@decomposes(aten.std.correction)
def std(x: Tensor, dim: Any = None, **options: Any) -> Tensor:
    return var(x, dim, **options).sqrt()


@decomposes(aten.std_mean.correction)
def std_mean(x: Tensor, dim: Any = None, **options: Any) -> _Pair:
    variance, mean = var_mean(x, dim, **options)
    return variance.sqrt(), mean


@decomposes(aten.cov.default)
def cov(x: Tensor, *, correction: int = 1, fweights: Any = None, aweights: Any = None) -> Tensor:
    rows = x if x.ndim == 2 else x.reshape(1, -1)
    weights = torch.ones_like(rows[0])
    for factors in (fweights, aweights):
        weights = weights if factors is None else weights * factors
    total = weights.sum()
    lost = 1 if aweights is None else (weights * aweights).sum() / total
    centred = rows - (rows * weights).sum(1, keepdim=True) / total
    result = (centred * weights) @ centred.T / (total - correction * lost).clamp(min=0)
    return result.squeeze()


@decomposes(aten.corrcoef.default)
def corrcoef(x: Tensor) -> Tensor:
    covariance = cov(x)
    if not covariance.ndim:
        return covariance / covariance
    deviation = covariance.diagonal().sqrt()
    return (covariance / deviation[:, None] / deviation).clamp(-1, 1)


def _p_norm(differences: Tensor, p: float) -> Tensor:
    magnitudes = differences.abs()
    if p == 0:
        return (magnitudes != 0).to(magnitudes.dtype).sum(-1)
    if p == math.inf:
        return magnitudes.amax(-1)
    return magnitudes.sum(-1) if p == 1 else (magnitudes**p).sum(-1) ** (1 / p)


@decomposes(aten.cdist.default, aten._cdist_forward.default)
def cdist(first: Tensor, second: Tensor, p: float = 2, compute_mode: int | None = None) -> Tensor:
    """Compute Euclidean distances by a MatMul, so that no tensor holds every pair's difference.

    It is in float64: in float32, a point's distance from itself would be far from zero.
    """
    if p != 2 or compute_mode == 2:
        return _p_norm(first.unsqueeze(-2) - second.unsqueeze(-3), p)
    x, y = first.double(), second.double().transpose(-1, -2)
    squares = (x * x).sum(-1, keepdim=True) + (y * y).sum(-2, keepdim=True) - 2 * (x @ y)
    return squares.clamp(min=0).sqrt().to(first.dtype)


@decomposes(aten.pdist.default, aten._pdist_forward.default)
def pdist(x: Tensor, p: float = 2) -> Tensor:
    count = x.shape[0]
    rows = torch.arange(count)
    starts = rows * (2 * count - rows - 1) // 2
    pairs = torch.arange(count * (count - 1) // 2)
    first = searchsorted(starts, pairs, right=True) - 1
    return _p_norm(x[first] - x[pairs - starts[first] + first + 1], p)

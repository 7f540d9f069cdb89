"""Scatters that reduce, and the ops that can be rewritten as one."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from export_model.exporters.translations.shapes import (
    along,
    at_least_1d,
    is_symbolic,
    known,
    restore_rank,
)
from export_model.exporters.translations.tables import aten, decomposes, replaces


def _fits_onnx(x: Tensor, index: Tensor, source: Tensor) -> bool:
    """Tell whether ONNX takes these operands: no scalar, and no source larger than its index."""
    if not x.ndim or not index.ndim == source.ndim == x.ndim:
        return False
    return all(known(a == b) for a, b in zip(index.shape, source.shape, strict=True))


def _fitted_to_onnx(x: Tensor, dim: int, index: Tensor, source: Tensor) -> tuple[Any, ...]:
    x, index, source = map(at_least_1d, (x, index, source))
    for axis, size in enumerate(index.shape):
        if not known(size == source.shape[axis]):
            source = source.index_select(axis, torch.arange(size))
    return x, dim, index, source


def _scatter(op: Any, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    if known(index.numel() == 0):
        return x.clone()
    if _fits_onnx(x, index, source):
        return NotImplemented
    return restore_rank(op(*_fitted_to_onnx(x, dim, index, source)), x)


for _op in (aten.scatter.src, aten.scatter_add.default):
    decomposes(_op)(functools.partial(_scatter, _op))


@decomposes(aten.scatter.value)
def scatter_value(x: Tensor, dim: int, index: Tensor, value: float) -> Tensor:
    """Handle a symbolic value and scalar tensors, which onnxscript's translation does not."""
    if x.ndim and index.ndim and not is_symbolic(value):
        return NotImplemented
    return x.scatter(dim, index, x.new_full(index.shape, value))


@decomposes(aten.scatter_reduce.two)
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if known(index.numel() == 0):
        return x.clone()
    if not _fits_onnx(x, index, source):
        fitted = _fitted_to_onnx(x, dim, index, source)
        return restore_rank(aten.scatter_reduce(*fitted, reduce, include_self=include_self), x)
    if include_self and reduce != "mean":
        return NotImplemented
    if reduce in ("amax", "amin"):  # any of the scattered values serves as the initial one
        start = x.scatter(dim, index, source)
    elif include_self:
        start = x
    else:
        start = x.scatter(dim, index, torch.full_like(source, reduce == "prod"))
    if reduce != "mean":
        return start.scatter_reduce(dim, index, source, reduce)
    counts = torch.full_like(x, include_self).scatter_add(dim, index, torch.ones_like(source))
    rounding = None if x.is_floating_point() else "floor"
    return start.scatter_add(dim, index, source).div(counts.clamp(min=1), rounding_mode=rounding)


@decomposes(aten.scatter.reduce, aten.scatter.value_reduce)
def scatter_with_reduce(x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str) -> Tensor:
    source = source if isinstance(source, Tensor) else x.new_full(index.shape, source)
    return x.scatter_reduce(dim, index, source, "sum" if reduce == "add" else "prod")


@decomposes(aten.index_reduce.default)
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    source = at_least_1d(source)
    positions = along(at_least_1d(index).long(), dim, source.ndim).expand(source.shape)
    return x.scatter_reduce(dim, positions, source, reduce, include_self=include_self)


@decomposes(aten.index_add.default)
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    return index_reduce(x, dim, index, source if alpha == 1 else source * alpha, "sum")


@decomposes(aten.put.default)
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    scatter = torch.scatter_add if accumulate else torch.scatter
    positions = torch.where(index < 0, index + x.numel(), index).flatten()
    return scatter(x.flatten(), 0, positions, source.flatten()).reshape(x.shape)


@replaces(torch.nn.functional.embedding_bag)
def embedding_bag(
    indices: Tensor, weight: Tensor, *, offsets: Tensor | None, mode: str, **options: Any
) -> Tensor:
    """Scatter the rows into their bags. onnxscript loops, and its shapes do not fit for maxima."""
    positions, rows = torch.arange(indices.numel()), weight.index_select(0, indices.flatten())
    if (max_norm := options["max_norm"]) is not None:
        norms = torch.linalg.vector_norm(rows, options["norm_type"], 1, keepdim=True)
        rows = rows * torch.where(norms > max_norm, max_norm / (norms + 1e-7), 1)
        if not isinstance(weight, torch.nn.Parameter):  # the caller sees the renormalized rows
            weight.index_copy_(0, indices.flatten().long(), rows)
    if indices.ndim == 2 or offsets is None:
        count, bags = indices.shape[0], positions // indices.shape[1]
    else:
        count = offsets.shape[0] - int(options["include_last_offset"])
        bags = torch.searchsorted(offsets.long(), positions, right=True) - 1
    if options["padding_idx"] is not None:  # it goes into one more bag, which is dropped
        is_padding = indices.flatten() == options["padding_idx"] % weight.shape[0]
        bags = bags.masked_fill(is_padding, count)
    if options["per_sample_weights"] is not None:
        rows = rows * options["per_sample_weights"].reshape(-1, 1)
    empty, reduce = rows.new_zeros(count + 1, weight.shape[1]), mode.replace("max", "amax")
    return index_reduce(empty, 0, bags, rows, reduce, include_self=mode == "sum")[:count]

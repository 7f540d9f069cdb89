"""Scatters that reduce, and the ops that are one in another spelling."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from export_model.exporters.translations.tables import (
    along,
    at_least_1d,
    aten,
    decomposes,
    is_from_sizes,
    known,
    ranked_like,
    replaces,
)


def _is_plain(x: Tensor, index: Tensor, source: Tensor) -> bool:
    """ONNX takes no scalar here, and no source that is larger than its index."""
    if not x.ndim or not index.ndim == source.ndim == x.ndim:
        return False
    return all(known(a == b) for a, b in zip(index.shape, source.shape, strict=True))


def _plain(x: Tensor, dim: int, index: Tensor, source: Tensor) -> tuple[Any, ...]:
    x, index, source = map(at_least_1d, (x, index, source))
    for axis, size in enumerate(index.shape):
        if not known(size == source.shape[axis]):
            source = source.index_select(axis, torch.arange(size))
    return x, dim, index, source


def _made_plain(op: Any) -> None:
    @decomposes(op)
    def scatter(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
        if known(index.numel() == 0):
            return x.clone()
        if _is_plain(x, index, source):
            return NotImplemented
        return ranked_like(op(*_plain(x, dim, index, source)), x)


_made_plain(aten.scatter.src)
_made_plain(aten.scatter_add.default)


@decomposes(aten.scatter.value)
def scatter_a_number(x: Tensor, dim: int, index: Tensor, value: Any) -> Any:
    """The translation takes no size as that number, and no scalar tensor."""
    if x.ndim and index.ndim and not is_from_sizes(value):
        return NotImplemented
    return x.scatter(dim, index, x.new_full(index.shape, value))


@decomposes(aten.scatter_reduce.two)
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    if known(index.numel() == 0):
        return x.clone()
    if not _is_plain(x, index, source):
        plain = _plain(x, dim, index, source)
        return ranked_like(aten.scatter_reduce(*plain, reduce, include_self=include_self), x)
    if include_self and reduce != "mean":
        return NotImplemented
    if reduce in ("amax", "amin"):  # any one of the items that land there will do as a start
        start = x.scatter(dim, index, source)
    else:
        start = (
            x if include_self else x.scatter(dim, index, torch.full_like(source, reduce == "prod"))
        )
    if reduce != "mean":
        return start.scatter_reduce(dim, index, source, reduce)
    counts = torch.full_like(x, include_self).scatter_add(dim, index, torch.ones_like(source))
    rounding = None if x.is_floating_point() else "floor"
    return start.scatter_add(dim, index, source).div(counts.clamp(min=1), rounding_mode=rounding)


@decomposes(aten.scatter.reduce, aten.scatter.value_reduce)
def scatter_and_combine(x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str) -> Tensor:
    source = source if isinstance(source, Tensor) else x.new_full(index.shape, source)
    return x.scatter_reduce(dim, index, source, "sum" if reduce == "add" else "prod")


@decomposes(aten.index_reduce.default)
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    source = at_least_1d(source)
    places = along(at_least_1d(index).long(), dim, source.ndim).expand(source.shape)
    return x.scatter_reduce(dim, places, source, reduce, include_self=include_self)


@decomposes(aten.index_add.default)
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    return index_reduce(x, dim, index, source if alpha == 1 else source * alpha, "sum")


@decomposes(aten.put.default)
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    scatter = torch.scatter_add if accumulate else torch.scatter
    places = torch.where(index < 0, index + x.numel(), index).flatten()
    return scatter(x.flatten(), 0, places, source.flatten()).reshape(x.shape)


@replaces(torch.nn.functional.embedding_bag)
def embedding_bag(
    indices: Tensor, weight: Tensor, *, offsets: Tensor | None, mode: str, **options: Any
) -> Any:
    """onnxscript loops over the bags, and for their maxima its shapes do not fit."""
    places, rows = torch.arange(indices.numel()), weight.index_select(0, indices.flatten())
    if (most := options["max_norm"]) is not None:
        norms = torch.linalg.vector_norm(rows, options["norm_type"], 1, keepdim=True)
        rows = rows * torch.where(norms > most, most / (norms + 1e-7), 1)
        if not isinstance(weight, torch.nn.Parameter):  # the caller sees the rows that shrank
            weight.index_copy_(0, indices.flatten().long(), rows)
    if indices.ndim == 2 or offsets is None:
        count, bags = indices.shape[0], places // indices.shape[1]
    else:
        count = offsets.shape[0] - int(options["include_last_offset"])
        bags = torch.searchsorted(offsets.long(), places, right=True) - 1
    if options["padding_idx"] is not None:  # it goes into one more bag, which is dropped
        bags = bags.masked_fill(
            indices.flatten() == options["padding_idx"] % weight.shape[0], count
        )
    if options["per_sample_weights"] is not None:
        rows = rows * options["per_sample_weights"].reshape(-1, 1)
    empty, reduce = rows.new_zeros(count + 1, weight.shape[1]), mode.replace("max", "amax")
    return index_reduce(empty, 0, bags, rows, reduce, include_self=mode == "sum")[:count]

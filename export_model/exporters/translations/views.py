"""Views, and writing back through them.

A view may be written to, so these are decomposed only after torch has taken all mutation out.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from export_model.exporters.translations.tables import along, aten, decomposes, known, prims


@decomposes(prims.view_of.default)
def view_of(x: Tensor) -> Tensor:
    return x.clone()


@decomposes(aten.squeeze.dims)
def squeeze(x: Tensor, dims: Sequence[int]) -> Tensor:
    """An axis that is not 1 stays. Whether a dynamic one is 1 becomes a condition of the graph."""
    gone = {dim % x.ndim for dim in dims if x.ndim and x.shape[dim] == 1}
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in gone])


@decomposes(aten.resize.default, aten.resize_as.default)
def resize(x: Tensor, shape: Any, **_: Any) -> Any:
    """What a larger tensor would gain is uninitialized."""
    shape = shape.shape if isinstance(shape, Tensor) else shape
    count = math.prod(shape)
    return x.flatten()[:count].reshape(shape) if count <= x.numel() else NotImplemented


def _places(x: Tensor) -> Tensor:
    return torch.arange(x.numel()).reshape(x.shape)


def _written(x: Tensor, places: Tensor, source: Tensor) -> Tensor:
    return x.flatten().scatter(0, places.flatten(), source.to(x.dtype).flatten()).reshape(x.shape)


@decomposes(aten.diagonal_scatter.default)
def diagonal_scatter(x: Tensor, source: Tensor, *which: int) -> Tensor:
    return _written(x, _places(x).diagonal(*which), source)


@decomposes(aten.as_strided_scatter.default)
def as_strided_scatter(
    x: Tensor, source: Tensor, size: Sequence[Any], stride: Sequence[Any], offset: Any = None
) -> Any:
    if not x.is_contiguous() or not known(x.storage_offset() == 0):
        return NotImplemented
    places = torch.scalar_tensor(offset or 0, dtype=torch.int64)
    for axis, (count, step) in enumerate(zip(size, stride, strict=True)):
        places = places + along(torch.arange(count) * step, axis, len(size))
    return _written(x, places, source)

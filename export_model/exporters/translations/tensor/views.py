"""Views, and writing back through them.

A view may be written to, so these are decomposed only after torch has taken all mutation out.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import optimization_hint

from export_model.exporters.translations.tables import (
    along,
    aten,
    decomposes,
    known,
    prims,
    replaces,
)


@decomposes(prims.view_of.default)
def view_of(x: Tensor) -> Tensor:
    return x.clone()


@decomposes(aten.squeeze.dims)
def squeeze(x: Tensor, dims: Sequence[int]) -> Tensor:
    """An axis that is not 1 stays. Whether a dynamic one is 1 becomes a condition of the graph."""
    gone = {dim % x.ndim for dim in dims if x.ndim and x.shape[dim] == 1}
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in gone])


@replaces(torch.squeeze, Tensor.squeeze, torch.squeeze_copy)
def bind_squeezed_axes(input: Tensor, *dims: Any, dim: Any = None) -> Any:
    """The tracer would keep a dynamic axis that has size 1. Its `int` binds the graph to 1."""
    given = dims or (range(input.ndim) if dim is None else [dim])
    axes = [axis for each in given for axis in (each if isinstance(each, Sequence) else [each])]
    for size in (input.shape[axis] for axis in axes if input.ndim):
        if optimization_hint(size, 2) == 1:
            int(size)
    return NotImplemented


@replaces(torch.unsafe_chunk, Tensor.unsafe_chunk)
def unsafe_chunk(*args: Any, **kwargs: Any) -> Any:
    """It differs from `chunk` only for autograd, and its translation needs a static size."""
    return torch.chunk(*args, **kwargs)


@replaces(Tensor.fill_diagonal_)
def fill_diagonal(x: Tensor, fill_value: Any, wrap: bool = False) -> Any:
    """torch writes through `as_strided`, which it cannot follow on a slice."""
    if wrap or x.ndim != 2:
        return NotImplemented
    return x.masked_fill_(torch.arange(x.shape[0])[:, None] == torch.arange(x.shape[1]), fill_value)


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

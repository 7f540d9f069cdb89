"""Views, and writing back through them.

A view may be written to, so these are decomposed only after functionalization.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import optimization_hint

from export_model.exporters.translations.shapes import along, known
from export_model.exporters.translations.tables import aten, decomposes, prims, replaces


@decomposes(prims.view_of.default)
def view_of(x: Tensor) -> Tensor:
    return x.clone()


@decomposes(aten.squeeze.dims)
def squeeze(x: Tensor, dims: Sequence[int]) -> Tensor:
    """Drop the axes of size 1. Whether a dynamic axis has that size becomes a guard."""
    dropped = {dim % x.ndim for dim in dims if x.ndim and x.shape[dim] == 1}
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in dropped])


@replaces(torch.squeeze, Tensor.squeeze, torch.squeeze_copy)
def specialize_squeezed_axes(input: Tensor, *dims: Any, dim: Any = None) -> Tensor:
    """Specialize each dynamic axis of size 1, by `int`, since the tracer would keep the axis."""
    named = dims or (range(input.ndim) if dim is None else [dim])
    axes = [axis for item in named for axis in (item if isinstance(item, Sequence) else [item])]
    for size in (input.shape[axis] for axis in axes if input.ndim):
        if optimization_hint(size, 2) == 1:
            int(size)
    return NotImplemented


@replaces(torch.unsafe_chunk, Tensor.unsafe_chunk)
def unsafe_chunk(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """Use `chunk`, which differs only for autograd. This op's translation needs a static size."""
    return torch.chunk(*args, **kwargs)


@replaces(Tensor.fill_diagonal_)
def fill_diagonal(x: Tensor, fill_value: float, wrap: bool = False) -> Tensor:
    """Fill by a mask. torch writes through `as_strided`, which it cannot follow on a slice."""
    if wrap or x.ndim != 2:
        return NotImplemented
    return x.masked_fill_(torch.arange(x.shape[0])[:, None] == torch.arange(x.shape[1]), fill_value)


@decomposes(aten.resize.default, aten.resize_as.default)
def resize(x: Tensor, shape: Any, **_: object) -> Tensor:
    """Shrink the tensor. What a larger one would gain is uninitialized, so that is left alone."""
    shape = shape.shape if isinstance(shape, Tensor) else shape
    count = math.prod(shape)
    return x.flatten()[:count].reshape(shape) if count <= x.numel() else NotImplemented


def _scatter_flat(x: Tensor, positions: Tensor, source: Tensor) -> Tensor:
    flat = x.flatten().scatter(0, positions.flatten(), source.to(x.dtype).flatten())
    return flat.reshape(x.shape)


@decomposes(aten.diagonal_scatter.default)
def diagonal_scatter(x: Tensor, source: Tensor, *which: int) -> Tensor:
    return _scatter_flat(x, torch.arange(x.numel()).reshape(x.shape).diagonal(*which), source)


@decomposes(aten.as_strided_scatter.default)
def as_strided_scatter(
    x: Tensor, source: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None
) -> Tensor:
    if not x.is_contiguous() or not known(x.storage_offset() == 0):
        return NotImplemented
    positions = torch.scalar_tensor(offset or 0, dtype=torch.int64)
    for axis, (count, step) in enumerate(zip(size, stride, strict=True)):
        positions = positions + along(torch.arange(count) * step, axis, len(size))
    return _scatter_flat(x, positions, source)

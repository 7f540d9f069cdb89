"""Ops that select elements, where the values decide which or how many."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from export_model.exporters.translations.shapes import known
from export_model.exporters.translations.tables import aten, decomposes, replaces
from export_model.exporters.translations.tensor.searching import searchsorted


@decomposes(aten.masked_select.default)
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten().index_select(0, mask.flatten().nonzero().squeeze(1))


@decomposes(aten.take.default)
def take(x: Tensor, index: Tensor) -> Tensor:
    return x.flatten()[index.flatten()].reshape(index.shape)


@replaces(torch.nn.functional.one_hot)
def one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """Look each class up, so that one which does not exist is an error, as it is in PyTorch."""
    if isinstance(num_classes, Tensor) or known(num_classes == -1):
        return NotImplemented
    classes = torch.arange(num_classes)
    checked = classes.index_select(0, input.reshape(input.numel())).reshape(input.shape)
    return (checked.unsqueeze(-1) == classes).long()


@replaces(torch.narrow, torch.Tensor.narrow)
def narrow(input: Tensor, dim: int, start: Tensor | int, length: int) -> Tensor:
    if not isinstance(start, Tensor):
        return NotImplemented
    first = torch.where(start < 0, start + input.shape[dim], start)
    return input.index_select(dim, first + torch.arange(length))


@decomposes(aten.roll.default)
def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    """Gather, unless each shift is a constant within its axis, as onnxscript needs."""
    rolled, pairs = x if dims else x.flatten(), list(zip(shifts, dims or [0], strict=True))
    if all(isinstance(n, int) and known(abs(n) <= rolled.shape[axis]) for n, axis in pairs):
        return NotImplemented
    for shift, axis in pairs:
        size = rolled.shape[axis]
        rolled = rolled.index_select(axis, (torch.arange(size) - shift) % torch.sym_max(size, 1))
    return rolled.reshape(x.shape)


@decomposes(aten.repeat_interleave.self_int)
def repeat_interleave(x: Tensor, repeats: int, dim: int | None = None, **_: object) -> Tensor:
    """Handle a dynamic count. onnxscript's translation is right only for a constant one."""
    if isinstance(repeats, int):
        return NotImplemented
    x, axis = (x.flatten(), 0) if dim is None else (x, dim % x.ndim)
    spread = x.unsqueeze(axis + 1).expand(*x.shape[: axis + 1], repeats, *x.shape[axis + 1 :])
    return spread.flatten(axis, axis + 1)


@decomposes(aten.repeat_interleave.Tensor)
def repeat_interleave_indices(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    if output_size is None:
        return NotImplemented
    positions = searchsorted(repeats.cumsum(0), torch.arange(output_size), right=True)
    return positions.to(repeats.dtype)


@decomposes(aten.combinations.default)
def combinations(x: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    if r == 0:
        return NotImplemented
    positions = torch.meshgrid(*[torch.arange(x.shape[0])] * r, indexing="ij")
    is_increasing = torch.ones_like(positions[0], dtype=torch.bool)
    for earlier, later in itertools.pairwise(positions):
        is_increasing = is_increasing & (earlier < later + int(with_replacement))
    return x[is_increasing.nonzero()]


@decomposes(aten.unique_consecutive.default)
def unique_consecutive(
    x: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    rows = x.flatten() if dim is None or not x.ndim else x.movedim(dim, 0)
    positions = torch.arange(rows.shape[0])
    differs = (rows != rows.index_select(0, (positions - 1).clamp(min=0))).unsqueeze(-1).flatten(1)
    starts_run = differs.any(1) | (positions == 0)
    starts, runs = starts_run.nonzero().squeeze(1), starts_run.long().cumsum(0) - 1
    counts = torch.zeros_like(starts).scatter_add(0, runs, torch.ones_like(runs))
    values = rows.index_select(0, starts)
    if dim is None or not x.ndim:
        return values, runs.reshape(x.shape) if dim is None else runs, counts
    return values.movedim(0, dim), runs, counts


@decomposes(aten.nonzero_static.default)
def nonzero_static(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    rows = torch.cat([x.nonzero(), torch.full((size, x.ndim), fill_value)])
    return rows.index_select(0, torch.arange(size))

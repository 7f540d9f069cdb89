"""Adaptive pooling, kernels of a dynamic size, and forms of average pooling that ONNX lacks."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from export_model.exporters.translations.shapes import along, is_symbolic, known, per_axis
from export_model.exporters.translations.tables import aten, decomposes, prims, replaces

_AVG_POOL = {1: functional.avg_pool1d, 2: functional.avg_pool2d, 3: functional.avg_pool3d}


def gather_taps(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    """Gather a filter's taps. `positions` is [taps, outputs], and replaces the negative `axis`."""
    index: Any = (..., positions, *[slice(None)] * (-1 - axis))
    return x[index]


def sum_taps(x: Tensor, axis: int) -> Tensor:
    """Sum over a filter's taps. They are few, so one pass is enough even at a dynamic count."""
    return prims.sum.default(x, [axis % x.ndim])


def _windows(size: int, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each window's positions as [taps, count], which of them count, and its length.

    A window that is shorter than the longest repeats its last position.
    """
    outputs = torch.arange(count)
    starts, ends = outputs * size // count, ((outputs + 1) * size + count - 1) // count
    longest = size // count if known(size % count == 0) else (size + 2 * count - 2) // count
    positions = starts + torch.arange(longest)[:, None]
    return torch.minimum(positions, ends - 1), positions < ends, ends - starts


@decomposes(
    aten.adaptive_avg_pool1d.default,
    aten.adaptive_avg_pool2d.default,
    aten.adaptive_avg_pool3d.default,
    aten._adaptive_avg_pool2d.default,
    aten._adaptive_avg_pool3d.default,
)
def adaptive_avg_pool(x: Tensor, counts: Sequence[int]) -> Tensor:
    axes = range(-len(counts), 0)
    if all(known(count == 1) for count in counts):
        return x.mean(list(axes), keepdim=True)
    pairs = list(zip(x.shape[axes[0] :], counts, strict=True))
    if all(isinstance(n, int) and isinstance(count, int) and n % count == 0 for n, count in pairs):
        return _AVG_POOL[len(counts)](x, [size // count for size, count in pairs])
    for axis, (size, count) in zip(axes, pairs, strict=True):
        positions, inside, lengths = _windows(size, count)
        inside = inside[(..., *[None] * (-1 - axis))]
        sums = sum_taps(torch.where(inside, gather_taps(x, axis, positions), 0), axis - 1)
        x = sums / along(lengths.to(x.dtype), axis, x.ndim)
    return x


@decomposes(
    aten.adaptive_max_pool1d.default,
    aten.adaptive_max_pool2d.default,
    aten.adaptive_max_pool3d.default,
)
def adaptive_max_pool(x: Tensor, counts: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Pool the last axis first, so that of equal values the earliest is found."""
    sizes = x.shape[-len(counts) :]
    index = torch.arange(math.prod(sizes)).reshape(sizes).expand(x.shape)
    for axis in range(-1, -1 - len(counts), -1):
        positions = _windows(x.shape[axis], counts[axis])[0]
        windows = gather_taps(x, axis, positions)
        best = windows.argmax(axis - 1, keepdim=True)
        index = gather_taps(index, axis, positions).gather(axis - 1, best).squeeze(axis - 1)
        x = windows.amax(axis - 1)
    return x, index


def _dynamic_adaptive_max_pool(
    rank: int, input: Tensor, output_size: Any, return_indices: bool = False
) -> Any:
    """Pool to a dynamic output size, which the aten ops do not take."""
    counts = output_size if isinstance(output_size, Sequence) else [output_size] * rank
    if not any(isinstance(count, torch.SymInt) for count in counts):
        return NotImplemented
    sizes = zip(counts, input.shape[-rank:], strict=True)
    results = adaptive_max_pool(input, [size if count is None else count for count, size in sizes])
    return results if return_indices else results[0]


for _rank in (1, 2, 3):
    for _suffix in ("", "_with_indices"):
        _function = getattr(functional, f"adaptive_max_pool{_rank}d{_suffix}")
        replaces(_function)(functools.partial(_dynamic_adaptive_max_pool, _rank))


def _avg_pool(
    rank: int,
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Handle a fixed divisor, which ONNX lacks, and padding with `ceil_mode`, which differs."""
    if divisor_override is None and not (ceil_mode and count_include_pad):
        return NotImplemented
    kernel, stride, padding = (
        per_axis(sizes, rank) for sizes in (kernel, stride or kernel, padding)
    )
    padded = functional.pad(x, [pad for pad in reversed(padding) for _ in range(2)])
    if divisor_override is None:
        result = _AVG_POOL[rank](padded, kernel, stride, 0, True, False)
    else:
        overhang = [n for step in reversed(stride) for n in (0, (step - 1) * ceil_mode)]
        means = _AVG_POOL[rank](functional.pad(padded, overhang), kernel, stride)
        result = means * (math.prod(kernel) / divisor_override)
    for axis in range(-rank, 0) if ceil_mode else ():
        # No window starts in the padding at the end.
        most = (x.shape[axis] + padding[axis] - 1) // stride[axis] + 1
        count = (padded.shape[axis] - kernel[axis] + stride[axis] - 1) // stride[axis] + 1
        result = result.index_select(axis, torch.arange(torch.sym_min(count, most)))
    return result


for _rank, _op in enumerate((aten.avg_pool1d, aten.avg_pool2d, aten.avg_pool3d), 1):
    decomposes(_op.default)(functools.partial(_avg_pool, _rank))


def _global_pool(
    pool: Any,
    reduce: Any,
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Reduce where a kernel spans a dynamic axis, as in `avg_pool2d(x, x.shape[2:])`."""
    steps = stride if is_symbolic(stride) else stride or kernel_size
    kernel, steps, pads = (
        per_axis(sizes if isinstance(sizes, Sequence) else [sizes], rank)
        for sizes in (kernel_size, steps, padding)
    )
    axes = [axis for axis in range(-rank, 0) if is_symbolic(kernel[axis])]
    are_whole = all(known(kernel[axis] == input.shape[axis]) and not pads[axis] for axis in axes)
    has_divisor = kwargs.get("divisor_override") or any(args[2:])
    if has_divisor or not (axes and are_whole):
        return NotImplemented
    for axis in axes:
        kernel[axis] = steps[axis] = 1
    reduced = reduce(input, axes, keepdim=True)
    return reduced if len(axes) == rank else pool(reduced, kernel, steps, pads, *args, **kwargs)


for _rank in (1, 2, 3):
    for _kind, _reduce in (("avg", torch.mean), ("max", torch.amax)):
        _function = getattr(functional, f"{_kind}_pool{_rank}d")
        replaces(_function)(functools.partial(_global_pool, _function, _reduce, _rank))

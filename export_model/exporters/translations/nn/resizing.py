"""Resampling images at every size: `interpolate`, `affine_grid` and 3D `grid_sample`.

ONNX's Resize is kept where it agrees with PyTorch. It differs with a fractional scale factor, since
it finds the size in float32, with antialiasing, and where nearest mode rounds the other way. There
each axis is gathered, at the positions that PyTorch's CPU kernels compute.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset20 as op
from torch import Tensor
from torch.nn import functional

from export_model.exporters.translations.nn.pooling import gather_taps, sum_taps
from export_model.exporters.translations.shapes import along, known
from export_model.exporters.translations.tables import Function, aten, decomposes, translates
from export_model.exporters.translations.tensor.size_arithmetic import holds_at_probe_sizes

_SMALL_OUTPUT = 128
"""Up to this sum of output sizes, PyTorch's kernel has special cases for ratios of 1 and 2."""


@dataclass(frozen=True)
class _Axis:
    """One spatial axis that is resized."""

    index: int
    size: int
    count: int
    """Its size in the result."""
    factor: float | None
    align_corners: bool

    @property
    def step(self) -> Tensor:
        """How far apart two pixels of the result lie in the source."""
        size, count = torch.scalar_tensor(self.size), torch.scalar_tensor(self.count)
        if self.align_corners:
            return (size - 1) / (count - 1).clamp(min=1) * (count > 1)
        return size / count if self.factor is None else torch.scalar_tensor(1 / self.factor)

    @property
    def outputs(self) -> Tensor:
        return torch.arange(self.count)

    def has_ratio(self, ratio: int) -> Tensor:
        return torch.scalar_tensor(self.count - ratio * self.size, dtype=torch.int64) == 0

    def weighted(self, x: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
        """Return the weighted sum of the taps. `positions` and `weights` are [taps, count]."""
        taps = gather_taps(x, self.index, positions.clamp(min=0).clamp(max=self.size - 1))
        total = sum_taps(taps * weights[(..., *[None] * (-1 - self.index))], self.index - 1)
        return total.to(x.dtype) if x.is_floating_point() else total.round().clamp(0, 255).byte()


def _axes(
    x: Tensor, counts: Sequence[int] | None, factors: Sequence[int] | None, align_corners: bool
) -> list[_Axis]:
    axes = []
    for axis in range(2 - x.ndim, 0):
        size = x.shape[axis]
        factor: Any = factors[axis] if factors else None
        if counts:
            count = counts[axis]
        else:
            count = size * int(factor) if _is_integer(factor) else torch.sym_int(size * factor)
        axes.append(_Axis(axis, size, count, factor, align_corners))
    return axes


def _is_integer(factor: object) -> bool:
    return isinstance(factor, int | float) and factor == int(factor)


def _nearest(exact: bool, x: Tensor, counts: Any, factors: Any) -> Tensor:
    axes = _axes(x, counts, factors, False)
    if not exact and all(map(_resize_agrees, axes)):
        return NotImplemented
    is_small = torch.scalar_tensor(sum(axis.count for axis in axes)) <= _SMALL_OUTPUT
    for axis in axes:
        positions = (
            ((axis.outputs.float() + 0.5 * exact) * axis.step).long().clamp(max=axis.size - 1)
        )
        for ratio in (1, 2) if axis.factor and not exact and len(axes) > 1 else ():
            positions = torch.where(
                is_small & axis.has_ratio(ratio), axis.outputs // ratio, positions
            )
        x = x.index_select(axis.index, positions)
    return x


def _resize_agrees(axis: _Axis) -> bool:
    """Tell whether Resize picks PyTorch's pixels, as at a UNet's sizes of 2 * n and 2 * n - 1."""
    if axis.factor is not None:
        return axis.factor in (1, 2, 4, 8, 16, 32)
    rest = 2 * axis.size - axis.count
    return known(axis.count == axis.size) or holds_at_probe_sizes(rest * (rest - 1) == 0)


def _cubic(distance: Tensor, a: float) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return torch.where(distance < 1, near, torch.where(distance < 2, far, 0))


def _linear_or_cubic(
    cubic: bool, x: Tensor, counts: Any, align_corners: bool, factors: Any
) -> Tensor:
    axes = _axes(x, counts, factors, align_corners)
    if all(axis.factor is None or (not counts and _is_integer(axis.factor)) for axis in axes):
        return NotImplemented
    if align_corners:  # which ignores the scale factor
        mode = "bicubic" if cubic else ("linear", "bilinear", "trilinear")[x.ndim - 3]
        sizes = [axis.count for axis in axes]
        return functional.interpolate(x, sizes, mode=mode, align_corners=True)
    for axis in axes:
        source = axis.step * (axis.outputs.float() + 0.5) - 0.5
        if not cubic:
            source = torch.where(axis.has_ratio(1), axis.outputs.float(), source.clamp(min=0))
        positions = source.floor() + (torch.arange(-1, 3) if cubic else torch.arange(2))[:, None]
        distance = (positions - source).abs()
        x = axis.weighted(x, positions.long(), _cubic(distance, -0.75) if cubic else 1 - distance)
    return x


def _antialiased(cubic: bool, x: Tensor, counts: Any, align_corners: bool, factors: Any) -> Tensor:
    """Resize with a filter that widens when shrinking, so that every source pixel counts."""
    radius = 2 if cubic else 1
    for axis in _axes(x, counts, factors, align_corners):
        width = axis.step.clamp(min=1)
        centre = axis.step * (axis.outputs.float() + 0.5)
        first = (centre - radius * width + 0.5).long().clamp(min=0)
        intervals = torch.sym_max(axis.count - int(align_corners), 1)
        max_width = (axis.size + intervals) // intervals
        positions = first + torch.arange(2 * radius * max_width + 1)[:, None]
        distance = ((positions - centre + 0.5) / width).abs()
        weights = _cubic(distance, -0.5) if cubic else (1 - distance).clamp(min=0)
        weights = weights * (positions < axis.size)
        total = sum_taps(weights, 0)
        weights = weights / torch.where(total == 0, 1, total)
        # PyTorch leaves alone an axis whose size stays.
        unchanged = torch.arange(positions.shape[0])[:, None] == 0
        positions = torch.where(axis.has_ratio(1), axis.outputs, positions)
        x = axis.weighted(x, positions, torch.where(axis.has_ratio(1), unchanged.float(), weights))
    return x


def _with_listed_factors(resize: Function, leading: int, x: Tensor, *args: Any) -> Tensor:
    """Adapt the default overload, which has a factor for each axis after `leading` arguments."""
    factors = [*args[leading:], None, None, None][: x.ndim - 2]
    return resize(x, *args[:leading], factors)


def _register(resize: Function, variant: bool, leading: int, names: str) -> None:
    """Register both overloads of the named ops. `variant` is `resize`'s `exact` or `cubic`."""
    function = functools.partial(resize, variant)
    for packet in (getattr(aten, name) for name in names.split()):
        decomposes(packet.vec)(function)
        decomposes(packet.default)(functools.partial(_with_listed_factors, function, leading))


for _rank in (1, 2, 3):
    _register(_nearest, False, 1, f"upsample_nearest{_rank}d")
    _register(_nearest, True, 1, f"_upsample_nearest_exact{_rank}d")
_register(_linear_or_cubic, False, 2, "upsample_linear1d upsample_bilinear2d upsample_trilinear3d")
_register(_linear_or_cubic, True, 2, "upsample_bicubic2d")
_register(_antialiased, False, 2, "_upsample_bilinear2d_aa")
_register(_antialiased, True, 2, "_upsample_bicubic2d_aa")


def _coordinates(count: int, align_corners: bool, dtype: torch.dtype) -> Tensor:
    """Return coordinates from -1 to 1, or between the end pixels' centres. A lone pixel is at 0."""
    from_middle = (2 * torch.arange(count) - (count - 1)).to(dtype)
    return from_middle / torch.scalar_tensor(count - int(align_corners), dtype=dtype).clamp(min=1)


@decomposes(aten.affine_grid_generator.default)
def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
    """Broadcast the coordinates, since torch's decomposition specializes the image's size."""
    counts = size[2:]
    columns = theta[(slice(None), *[None] * len(counts))].unbind(-1)
    grid = columns[-1]
    for axis, count in enumerate(counts):
        line = along(_coordinates(count, align_corners, theta.dtype), axis + 1, len(counts) + 2)
        grid = grid + line * columns[len(counts) - 1 - axis]
    return grid


@translates(aten.grid_sampler_3d.default)
def grid_sampler_3d(
    x: ir.Value, grid: ir.Value, mode: int, padding: int, align_corners: bool
) -> ir.Value:
    return op.GridSample(
        x,
        grid,
        mode=("linear", "nearest")[mode],
        padding_mode=("zeros", "border", "reflection")[padding],
        align_corners=align_corners,
    )

"""`interpolate`, at every size.

ONNX's Resize is kept where it is PyTorch's. It is not with a fractional scale factor, since it
finds the size in float32, nor with antialiasing, nor for the nearest item, where the two round
apart. There each axis is gathered, at the places that PyTorch's CPU kernels compute.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from export_model.exporters.translations.nn.pooling import taps_of
from export_model.exporters.translations.tables import aten, decomposes, known, sum_of_taps
from export_model.exporters.translations.tensor.sizes import holds_when_tried

_SMALL_OUTPUT = 128
"""Up to this sum of its sizes, PyTorch has a kernel that knows a copy and a doubling by sight."""


@dataclass(frozen=True)
class _Axis:
    index: int
    size: Any
    count: Any
    """Its size in the result."""
    factor: float | None
    align_corners: bool

    @property
    def step(self) -> Tensor:
        """How far apart two items of the result lie in the source."""
        size, count = torch.scalar_tensor(self.size), torch.scalar_tensor(self.count)
        if self.align_corners:
            return (size - 1) / (count - 1).clamp(min=1) * (count > 1)
        return size / count if self.factor is None else torch.scalar_tensor(1 / self.factor)

    @property
    def outputs(self) -> Tensor:
        return torch.arange(self.count)

    def has_ratio(self, ratio: int) -> Tensor:
        return torch.scalar_tensor(self.count - ratio * self.size, dtype=torch.int64) == 0

    def weighted(self, x: Tensor, places: Tensor, weights: Tensor) -> Tensor:
        """Both are [taps, count]."""
        taps = taps_of(x, self.index, places.clamp(min=0).clamp(max=self.size - 1))
        total = sum_of_taps(taps * weights[(..., *[None] * (-1 - self.index))], self.index - 1)
        return total.to(x.dtype) if x.is_floating_point() else total.round().clamp(0, 255).byte()


def _axes(
    x: Tensor, counts: Sequence[Any] | None, factors: Sequence[Any] | None, align_corners: bool
) -> list[_Axis]:
    found = []
    for axis in range(2 - x.ndim, 0):
        size = x.shape[axis]
        factor: Any = factors[axis] if factors else None
        if counts:
            count = counts[axis]
        else:
            count = size * int(factor) if _is_whole(factor) else torch.sym_int(size * factor)
        found.append(_Axis(axis, size, count, factor, align_corners))
    return found


def _is_whole(factor: Any) -> bool:
    return isinstance(factor, int | float) and factor == int(factor)


def _nearest(exact: bool, x: Tensor, counts: Any, factors: Any) -> Any:
    axes = _axes(x, counts, factors, False)
    if not exact and all(map(_rounds_alike, axes)):
        return NotImplemented
    is_small = torch.scalar_tensor(sum(axis.count for axis in axes)) <= _SMALL_OUTPUT
    for axis in axes:
        places = ((axis.outputs.float() + 0.5 * exact) * axis.step).long().clamp(max=axis.size - 1)
        for ratio in (1, 2) if axis.factor and not exact and len(axes) > 1 else ():
            places = torch.where(is_small & axis.has_ratio(ratio), axis.outputs // ratio, places)
        x = x.index_select(axis.index, places)
    return x


def _rounds_alike(axis: _Axis) -> bool:
    """A UNet doubles a size, or doubles it less one, and there no place is near a whole number."""
    if axis.factor is not None:
        return axis.factor in (1, 2, 4, 8, 16, 32)
    rest = 2 * axis.size - axis.count
    return known(axis.count == axis.size) or holds_when_tried(rest * (rest - 1) == 0)


def _cubic(distance: Tensor, a: float) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return torch.where(distance < 1, near, torch.where(distance < 2, far, 0))


def _smooth(cubic: bool, x: Tensor, counts: Any, align_corners: bool, factors: Any) -> Any:
    axes = _axes(x, counts, factors, align_corners)
    if all(axis.factor is None or (not counts and _is_whole(axis.factor)) for axis in axes):
        return NotImplemented
    if align_corners:  # which takes no notice of a factor
        return torch.nn.functional.interpolate(
            x, [axis.count for axis in axes], mode=_mode(cubic, x), align_corners=True
        )
    for axis in axes:
        source = axis.step * (axis.outputs.float() + 0.5) - 0.5
        if not cubic:
            source = torch.where(axis.has_ratio(1), axis.outputs.float(), source.clamp(min=0))
        places = source.floor() + (torch.arange(-1, 3) if cubic else torch.arange(2))[:, None]
        distance = (places - source).abs()
        x = axis.weighted(x, places.long(), _cubic(distance, -0.75) if cubic else 1 - distance)
    return x


def _mode(cubic: bool, x: Tensor) -> str:
    return "bicubic" if cubic else ("linear", "bilinear", "trilinear")[x.ndim - 3]


def _antialiased(cubic: bool, x: Tensor, counts: Any, align_corners: bool, factors: Any) -> Tensor:
    """Shrinking widens the filter, so that every item of the source counts."""
    radius = 2 if cubic else 1
    for axis in _axes(x, counts, factors, align_corners):
        width = axis.step.clamp(min=1)
        centre = axis.step * (axis.outputs.float() + 0.5)
        first = (centre - radius * width + 0.5).long().clamp(min=0)
        fewest = torch.sym_max(axis.count - int(align_corners), 1)
        most_width = (axis.size + fewest) // fewest
        places = first + torch.arange(2 * radius * most_width + 1)[:, None]
        distance = ((places - centre + 0.5) / width).abs()
        weights = _cubic(distance, -0.5) if cubic else (1 - distance).clamp(min=0)
        weights = weights * (places < axis.size)
        total = sum_of_taps(weights, 0)
        weights = weights / torch.where(total == 0, 1, total)
        # PyTorch leaves alone an axis whose size stays.
        unchanged = torch.arange(places.shape[0])[:, None] == 0
        places = torch.where(axis.has_ratio(1), axis.outputs, places)
        x = axis.weighted(x, places, torch.where(axis.has_ratio(1), unchanged.float(), weights))
    return x


def _with_listed_factors(resize: Any, leading: int, x: Tensor, *args: Any) -> Any:
    """An op's plain form takes a factor for each axis, after `leading` other arguments."""
    factors = [*args[leading:], None, None, None][: x.ndim - 2]
    return resize(x, *args[:leading], factors)


for _resize, _leading, _names in (
    (
        functools.partial(_nearest, False),
        1,
        "upsample_nearest1d upsample_nearest2d upsample_nearest3d",
    ),
    (
        functools.partial(_nearest, True),
        1,
        "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d",
    ),
    (
        functools.partial(_smooth, False),
        2,
        "upsample_linear1d upsample_bilinear2d upsample_trilinear3d",
    ),
    (functools.partial(_smooth, True), 2, "upsample_bicubic2d"),
    (functools.partial(_antialiased, False), 2, "_upsample_bilinear2d_aa"),
    (functools.partial(_antialiased, True), 2, "_upsample_bicubic2d_aa"),
):
    for _name in _names.split():
        decomposes(getattr(aten, _name).vec)(_resize)
        decomposes(getattr(aten, _name).default)(
            functools.partial(_with_listed_factors, _resize, _leading)
        )

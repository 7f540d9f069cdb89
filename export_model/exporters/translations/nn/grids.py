"""`affine_grid`, whose usual decomposition fixes the size of the image, and sampling volumes."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir
import torch
from onnxscript import opset20 as op
from torch import Tensor

from export_model.exporters.translations.shapes import along
from export_model.exporters.translations.tables import aten, decomposes, translates


def _coordinates(count: int, align_corners: bool, dtype: torch.dtype) -> Tensor:
    """Return coordinates from -1 to 1, or between the end pixels' centres. A lone pixel is at 0."""
    from_middle = (2 * torch.arange(count) - (count - 1)).to(dtype)
    return from_middle / torch.scalar_tensor(count - int(align_corners), dtype=dtype).clamp(min=1)


@decomposes(aten.affine_grid_generator.default)
def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
    counts = size[2:]
    columns = theta[(slice(None), *[None] * len(counts))].unbind(-1)
    grid = columns[-1]
    for axis, count in enumerate(counts):
        line = along(_coordinates(count, align_corners, theta.dtype), axis + 1, len(counts) + 2)
        grid = grid + line * columns[len(counts) - 1 - axis]
    return grid


@translates(aten.grid_sampler_3d.default)
def sample_volume(
    x: ir.Value, grid: ir.Value, mode: int, padding: int, align_corners: bool
) -> ir.Value:
    return op.GridSample(
        x,
        grid,
        mode=("linear", "nearest")[mode],
        padding_mode=("zeros", "border", "reflection")[padding],
        align_corners=align_corners,
    )

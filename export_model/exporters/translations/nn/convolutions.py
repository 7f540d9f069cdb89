"""Convolutions and paddings that onnxscript gets wrong, or that ONNX's ops refuse."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from export_model.exporters.translations.shapes import along, known, per_axis
from export_model.exporters.translations.tables import aten, decomposes


@decomposes(aten.conv3d.default)
def conv3d(x: Tensor, weight: Tensor, bias: Tensor | None = None, *settings: Any) -> Tensor:
    """Supply a zero bias. For a missing one, onnxscript makes zeros of the wrong shape."""
    if bias is not None:
        return NotImplemented
    return aten.conv3d.default(x, weight, weight.new_zeros(weight.shape[0]), *settings)


def _transposed_conv(
    op: Any,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    output_padding: Sequence[int] = (0,),
    groups: int = 1,
    dilation: Sequence[int] = (1,),
) -> Tensor:
    """Pad separately where the output padding reaches the stride, as dilation lets it."""
    rank = weight.ndim - 2
    stride, padding, extra = (per_axis(sizes, rank) for sizes in (stride, padding, output_padding))
    if all(more < step for more, step in zip(extra, stride, strict=True)):
        return NotImplemented
    unpadded = op(x, weight, None, stride, [0] * rank, [0] * rank, groups, dilation)
    widths = [
        n for axis in reversed(range(rank)) for n in (-padding[axis], extra[axis] - padding[axis])
    ]
    result = functional.pad(unpadded, widths)
    return result if bias is None else result + along(bias, -1 - rank, result.ndim)


for _op in (
    aten.conv_transpose1d.default,
    aten.conv_transpose2d.input,
    aten.conv_transpose3d.input,
):
    decomposes(_op)(functools.partial(_transposed_conv, _op))


@decomposes(aten.pad.default)
def pad(x: Tensor, widths: Sequence[int], mode: str = "constant", value: Any = None) -> Tensor:
    """Pad first and crop afterwards, as PyTorch does where some widths are negative."""
    if mode not in ("reflect", "replicate") or not any(known(width < 0) for width in widths):
        return NotImplemented
    padded = functional.pad(x, [torch.sym_max(width, 0) for width in widths], mode)
    return functional.pad(padded, [torch.sym_min(width, 0) for width in widths])

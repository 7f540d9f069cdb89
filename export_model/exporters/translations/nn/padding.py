"""Paddings that ONNX's Pad refuses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from export_model.exporters.translations.shapes import known
from export_model.exporters.translations.tables import aten, decomposes


@decomposes(aten.pad.default)
def pad(x: Tensor, widths: Sequence[int], mode: str = "constant", value: Any = None) -> Tensor:
    """Pad first and crop afterwards, as PyTorch does where some widths are negative."""
    if mode not in ("reflect", "replicate") or not any(known(width < 0) for width in widths):
        return NotImplemented
    grown = functional.pad(x, [torch.sym_max(width, 0) for width in widths], mode)
    return functional.pad(grown, [torch.sym_min(width, 0) for width in widths])

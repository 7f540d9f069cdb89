"""Cross entropy with soft or smoothed labels, which ONNX's op does not take."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from export_model.exporters.translations.tables import along, aten, decomposes

_NONE, _MEAN = 0, 1


@decomposes(aten.cross_entropy_loss.default)
def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Any:
    if not target.is_floating_point() and not label_smoothing and logits.ndim > 1:
        return NotImplemented
    axis = min(1, logits.ndim - 1)
    classes = logits.shape[axis]
    weights = along(logits.new_ones(classes) if weight is None else weight, axis, logits.ndim)
    if target.is_floating_point():
        chances, kept = target, torch.ones_like(target.select(axis, 0))
        counts = kept
    else:
        kept = (target != ignore_index).to(logits.dtype)
        is_label = target.unsqueeze(axis) == along(torch.arange(classes), axis, logits.ndim)
        chances = is_label.to(logits.dtype)
        counts = (chances * weights).sum(axis) * kept
    chances = chances * (1 - label_smoothing) + label_smoothing / logits.new_full((), classes)
    losses = -(logits.log_softmax(axis) * chances * weights).sum(axis) * kept
    if reduction == _NONE:
        return losses
    return losses.sum() / counts.sum() if reduction == _MEAN else losses.sum()

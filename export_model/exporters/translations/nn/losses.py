"""Losses that ONNX has no op for, or whose PyTorch code reads a tensor's values."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from export_model.exporters.translations.shapes import along
from export_model.exporters.translations.tables import aten, decomposes, replaces

_NONE, _MEAN = 0, 1


@decomposes(aten.cross_entropy_loss.default)
def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    if not target.is_floating_point() and not label_smoothing and logits.ndim > 1:
        return NotImplemented
    axis = min(1, logits.ndim - 1)
    classes = logits.shape[axis]
    weights = along(logits.new_ones(classes) if weight is None else weight, axis, logits.ndim)
    if target.is_floating_point():
        probabilities, kept = target, torch.ones_like(target.select(axis, 0))
        counts = kept
    else:
        kept = (target != ignore_index).to(logits.dtype)
        is_label = target.unsqueeze(axis) == along(torch.arange(classes), axis, logits.ndim)
        probabilities = is_label.to(logits.dtype)
        counts = (probabilities * weights).sum(axis) * kept
    probabilities = probabilities * (1 - label_smoothing) + label_smoothing / logits.new_full(
        (), classes
    )
    losses = -(logits.log_softmax(axis) * probabilities * weights).sum(axis) * kept
    if reduction == _NONE:
        return losses
    return losses.sum() / counts.sum() if reduction == _MEAN else losses.sum()


@replaces(torch.nn.functional.gaussian_nll_loss)
def gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Tensor | float, *, full: bool, eps: float, reduction: str
) -> Tensor:
    """Compute the loss without PyTorch's check. A negative variance gives NaN."""
    if not isinstance(var, Tensor):
        return NotImplemented
    var = var if var.ndim == input.ndim else var.unsqueeze(-1)
    var = torch.where(var < 0, math.nan, var.clamp(min=eps))
    loss = (var.log() + (input - target) ** 2 / var + full * math.log(2 * math.pi)) / 2
    return loss if reduction == "none" else loss.mean() if reduction == "mean" else loss.sum()

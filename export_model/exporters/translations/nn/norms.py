"""Group norm as one node, and batch norm on a batch's own statistics."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset20 as op
from torch import Tensor

from export_model.exporters.translations.shapes import along, require_equal
from export_model.exporters.translations.tables import aten, composite, decomposes, translates


@translates(aten.group_norm.default)
def group_norm(
    x: Any,
    groups: int,
    weight: ir.Value | None = None,
    bias: ir.Value | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> ir.Value:
    def filled(number: int) -> Any:
        fill = ir.tensor(np.full(1, number, x.dtype.numpy()))
        return op.ConstantOfShape(op.Shape(x, start=1, end=2), value=fill)

    gamma, beta = filled(1) if weight is None else weight, filled(0) if bias is None else bias
    return composite.GroupNorm(x, gamma, beta, groups=groups, epsilon=float(eps))


def _update(running: Tensor | None, statistic: Tensor, momentum: float) -> None:
    if running is not None:
        running.copy_(running * (1 - momentum) + statistic * momentum)


@decomposes(aten.instance_norm.default)
def instance_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    """Update the running statistics, which onnxscript's translation does not."""
    if not use_input_stats or (running_mean is None and running_var is None):
        return NotImplemented
    variance, mean = torch.var_mean(x, list(range(2, x.ndim)))
    _update(running_mean, mean.mean(0), momentum)
    _update(running_var, variance.mean(0), momentum)
    return torch.instance_norm(x, weight, bias, None, None, True, momentum, eps, cudnn_enabled)


@decomposes(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
def native_batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    for statistic in (running_mean, running_var):
        if statistic is not None:
            require_equal(statistic.shape[0], x.shape[1])
    axes = [0, *range(2, x.ndim)]
    if training:
        variance, mean = torch.var_mean(x, axes, correction=0)
        _update(running_mean, mean, momentum)
        if running_var is not None:
            _update(running_var, x.var(axes), momentum)
    else:
        assert running_mean is not None and running_var is not None
        variance, mean = running_var, running_mean
    scale = (variance + eps).rsqrt()
    centred = x - along(mean, 1, x.ndim)
    result = centred * along(scale if weight is None else scale * weight, 1, x.ndim)
    result = result if bias is None else result + along(bias, 1, x.ndim)
    return (result, mean, scale) if training else (result, x.new_zeros(0), x.new_zeros(0))


@decomposes(aten.batch_norm.default)
def batch_norm(*args: Any) -> Tensor:
    """In eval mode, use the op that has a translation, which spares a second trace."""
    is_training, settings = args[5], args[6:8]
    if is_training:
        return native_batch_norm(*args[:8])[0]
    return aten._native_batch_norm_legit_no_training(*args[:5], *settings)[0]

"""The ops that we translate ourselves. onnxscript's library covers the rest."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset20 as op

from export_model.exporters import attention, linspace

aten = torch.ops.aten


def group_norm(
    x: Any,
    groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Any:
    def filled(number: int) -> Any:
        fill = ir.tensor(np.full(1, number, x.dtype.numpy()))
        return op.ConstantOfShape(op.Shape(x, start=1, end=2), value=fill)

    gamma, beta = filled(1) if weight is None else weight, filled(0) if bias is None else bias
    return attention.composite.GroupNorm(x, gamma, beta, groups=groups, epsilon=float(eps))


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    aten.scaled_dot_product_attention.default: attention.scaled_dot_product_attention,
    aten.group_norm.default: group_norm,
    torch.ops.export_model.linspace.default: linspace.translate_ours,
    aten.linspace.default: linspace.translate,
    aten.linspace.Tensor_Tensor: linspace.translate,
    aten.linspace.Tensor_Scalar: linspace.translate,
    aten.linspace.Scalar_Tensor: linspace.translate,
}

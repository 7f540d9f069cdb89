"""Ops on float64 tensors whose Python numbers onnxscript would round to float32 first.

Each is written with float64 scalar tensors, or in arithmetic that keeps its numbers in float64.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset20 as op
from onnxscript.function_libs.torch_lib.ops.core import aten_pow_scalar
from torch import Tensor

from export_model.exporters.translations.tables import aten, decomposes, translates


def _scalar(number: Any) -> Any:
    if number is None or isinstance(number, Tensor):
        return number
    return torch.scalar_tensor(number, dtype=torch.float64)


@decomposes(aten.full.default)
def full(size: Sequence[int], number: float, *, dtype: Any = None, **_: object) -> Tensor:
    if not isinstance(number, float):
        return NotImplemented
    if dtype == torch.int64:
        return torch.full(size, int(number), dtype=dtype)
    return _scalar(number).expand(size).clone() if dtype == torch.float64 else NotImplemented


@decomposes(aten.full_like.default, aten.fill.Scalar)
def full_like(x: Tensor, number: float, *, dtype: torch.dtype | None = None, **_: object) -> Tensor:
    return full(x.shape, number, dtype=dtype or x.dtype)


@decomposes(aten.new_full.default)
def new_full(x: Tensor, size: Any, number: float, *, dtype: Any = None, **_: object) -> Tensor:
    return full(size, number, dtype=dtype or x.dtype)


@translates(aten.pow.Scalar)
def pow_scalar(base: Any, exponent: Any) -> ir.Value:
    if exponent.dtype == ir.DataType.DOUBLE and isinstance(base, float):
        return op.Pow(op.Constant(value=ir.tensor(base, dtype=exponent.dtype)), exponent)
    return aten_pow_scalar(base, exponent)


def _clamp(x: Tensor, min: float | None = None, max: float | None = None) -> Tensor:
    return x.clamp(_scalar(min), _scalar(max))


def _add(x: Tensor, y: Tensor | float, alpha: float = 1) -> Tensor:
    return NotImplemented if alpha == 1 else x + y * _scalar(alpha)


def _subtract(x: Tensor, y: Tensor | float, alpha: float = 1) -> Tensor:
    return NotImplemented if alpha == 1 else x - y * _scalar(alpha)


def _isclose(
    x: Tensor, y: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    close = (x == y) | (((x - y).abs() <= atol + rtol * y.abs()) & y.isfinite())
    return close | (x.isnan() & y.isnan()) if equal_nan else close


def _addmm(x: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return NotImplemented if {alpha, beta} <= {0, 1} else x * beta + (a @ b) * alpha


_IN_FLOAT64: dict[Any, Callable[..., Any]] = {
    aten.add.Tensor: _add,
    aten.addcdiv.default: lambda x, a, b, value=1: x + value * a / b,
    aten.addcmul.default: lambda x, a, b, value=1: x + value * a * b,
    aten.addmm.default: _addmm,
    aten.clamp.default: _clamp,
    aten.clamp_max.default: lambda x, max: _clamp(x, None, max),
    aten.clamp_min.default: _clamp,
    aten.deg2rad.default: lambda x: x * (math.pi / 180),
    aten.hardtanh.default: lambda x, min_val=-1.0, max_val=1.0: _clamp(x, min_val, max_val),
    aten.isclose.default: _isclose,
    aten.leaky_relu.default: lambda x, slope=0.01: torch.where(x > 0, x, x * slope),
    aten.lerp.Scalar: lambda x, end, weight: x.lerp(end, _scalar(weight)),
    aten.log10.default: lambda x: x.log() / math.log(10),
    aten.log2.default: lambda x: x.log() / math.log(2),
    aten.masked_fill.Scalar: lambda x, mask, value: torch.where(mask, _scalar(value), x),
    aten.rad2deg.default: lambda x: x * (180 / math.pi),
    aten.sinc.default: lambda x: torch.where(x == 0, 1, (x * math.pi).sin() / (x * math.pi)),
    aten.sub.Tensor: _subtract,
}


def _if_float64(function: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Tensor:
    if getattr(x, "dtype", None) != torch.float64:
        return NotImplemented
    return function(x, *args, **kwargs)


for _op, _function in _IN_FLOAT64.items():
    decomposes(_op)(functools.partial(_if_float64, _function))

"""Elementwise ops that onnxscript lacks, or spells in a way that loses digits."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset20 as op
from onnxscript.function_libs.torch_lib.ops.core import aten_scalar_tensor
from torch import Tensor

from export_model.exporters.translations.tables import aten, decomposes, prims, replaces, translates


@decomposes(prims.fmax.default)
def fmax(x: Tensor, y: Tensor) -> Tensor:
    return torch.where((x > y) | (y != y), x, y)


@decomposes(prims.fmin.default)
def fmin(x: Tensor, y: Tensor) -> Tensor:
    return torch.where((x < y) | (y != y), x, y)


@decomposes(aten.signbit.default, prims.signbit.default)
def signbit(x: Tensor) -> Tensor:
    """Only a division tells the two zeros apart."""
    return (x < 0) | (x.reciprocal() < 0) if x.is_floating_point() else x < 0


@decomposes(prims.scalar_tensor.default)
def scalar_tensor(number: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    return torch.scalar_tensor(number, dtype=dtype)


@translates(aten.scalar_tensor.default)
def _scalar(
    number: Any, dtype: int = -1, layout: Any = "", device: Any = "", pin_memory: Any = False
) -> Any:
    """onnxscript rounds a Python float to float32 first, even for a float64 tensor."""
    if dtype == ir.DataType.DOUBLE and isinstance(number, float):
        return op.Constant(value=ir.tensor(np.float64(number)))
    return aten_scalar_tensor(number, dtype)


@decomposes(prims.hypot.default)
def hypot(x: Tensor, y: Tensor) -> Tensor:
    """No square is taken of either, which could overflow."""
    large, small = torch.maximum(x.abs(), y.abs()), torch.minimum(x.abs(), y.abs())
    ratio = torch.where(large == small, 1, small / large)
    return large * (1 + ratio * ratio).sqrt()


def _power_of_two_below(size: Tensor) -> Tensor:
    """The exponent e of float64 sizes, with 2**e <= size < 2**(e + 1)."""
    guess = size.log2().floor()
    return guess + (size >= 2 ** (guess + 1)).double() - (size < 2**guess).double()


@decomposes(aten.frexp.Tensor)
def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    exponent = torch.where(x.isfinite() & (x != 0), _power_of_two_below(x.double().abs()) + 1, 0)
    return (x.double() / 2**exponent).to(x.dtype), exponent.int()


@decomposes(prims.nextafter.default)
def nextafter(x: Tensor, target: Tensor) -> Any:
    if x.dtype != torch.float32:
        return NotImplemented
    start, limits = x.double().clamp(-(2.0**128), 2.0**128), torch.finfo(x.dtype)
    direction = (target > x).double() - (target < x).double()
    # Just below a power of two, the numbers are half as far apart as above it.
    probe = (start + direction * start.abs() * limits.eps / 4).abs().clamp(min=limits.tiny)
    moved = start + direction * 2 ** _power_of_two_below(probe) * limits.eps
    return torch.where(target != target, target, moved.to(x.dtype))


@decomposes(aten.log1p.default)
def log1p(x: Tensor) -> Any:
    """Near 0, the second term gives back what the rounding of 1 + x lost."""
    if not x.is_floating_point():
        return NotImplemented
    whole = 1 + x
    return whole.log() + torch.where(x.abs() < 0.5, (x - (whole - 1)) / whole, 0)


@decomposes(aten.expm1.default)
def expm1(x: Tensor) -> Any:
    """Near 0 it takes no difference, which would cancel."""
    if not x.is_floating_point():
        return NotImplemented
    power = x.exp()
    return torch.where(x.abs() < 0.5, (x / 2).tanh() * (power + 1), power - 1)


@decomposes(aten.log_sigmoid.default)
def log_sigmoid(x: Tensor) -> Tensor:
    """The logarithm of a sigmoid would be -inf from -17 down."""
    return x.clamp(max=0) - (-x.abs()).exp().log1p()


@replaces(torch.equal, torch.Tensor.equal)
def equal(x: Tensor, y: Tensor) -> Any:
    return x.shape == y.shape and (x == y).all().item()


@replaces(torch.allclose, torch.Tensor.allclose)
def allclose(*args: Any, **kwargs: Any) -> Any:
    return torch.isclose(*args, **kwargs).all().item()


@decomposes(aten.erfinv.default, prims.erf_inv.default)
def erfinv(x: Tensor) -> Tensor:
    """Winitzki's estimate, then Newton's steps on erf's series: ONNX's Erf is too rough."""
    size = x.double().abs()
    logarithm, a = ((1 - size) * (1 + size)).log(), 0.147
    middle = 2 / (math.pi * a) + logarithm / 2
    root = ((middle * middle - logarithm / a).sqrt() - middle).clamp(min=0).sqrt()
    odd = torch.arange(1, 141, 2, dtype=torch.float64)
    for _ in range(3):
        square = (root * root).clamp(min=1e-300)
        terms = ((2 * square).log().unsqueeze(-1) * (odd // 2) - odd.log().cumsum(0)).exp()
        root = root - root * terms.sum(-1) + size * square.exp() * (math.sqrt(math.pi) / 2)
    result = x.sign() * torch.where(size == 1, math.inf, torch.where(size > 1, math.nan, root))
    return result.to(x.dtype if x.is_floating_point() else torch.get_default_dtype())

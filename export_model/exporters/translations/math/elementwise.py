"""Elementwise ops that onnxscript lacks, or gets wrong on some values."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset20 as op
from onnxscript.function_libs.torch_lib.ops.core import aten_scalar_tensor
from torch import Tensor

from export_model.exporters.translations.deferred import builds, input_type
from export_model.exporters.translations.tables import aten, decomposes, prims, replaces, translates
from export_model.graph import query as q
from export_model.graph.builder import Builder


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


@decomposes(aten.sign.default)
def sign(x: Tensor) -> Any:
    """It is 0 for NaN."""
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype) if x.is_floating_point() else NotImplemented


@decomposes(aten.heaviside.default)
def heaviside(x: Tensor, values: Tensor) -> Tensor:
    return torch.where(x == 0, values, (x > 0).to(x.dtype))


@decomposes(aten.logit.default)
def logit(x: Tensor, eps: float | None = None) -> Any:
    """The translation's own clamping turns NaN into a number."""
    if eps is None:
        return NotImplemented
    return torch.where(x < eps, eps, torch.where(x > 1 - eps, 1 - eps, x)).logit()


@decomposes(aten.atan2.default, prims.atan2.default)
def atan2(y: Tensor, x: Tensor) -> Tensor:
    """The sign of a zero picks the side of an axis, as in C."""
    if not (y.is_floating_point() and x.dtype == y.dtype):
        dtype = torch.result_type(y, x)
        y, x = (each.to(dtype if dtype.is_floating_point else torch.float32) for each in (y, x))
    rise, run = y.abs(), x.abs()
    # Two zeros and two infinities have no quotient.
    angle = torch.where(rise == run, (rise != 0).to(y.dtype), rise / run).atan()
    angle = torch.where(signbit(x), math.pi - angle, angle)
    return angle * (1 - 2 * signbit(y).to(y.dtype))


@decomposes(aten.angle.default)
def angle(x: Tensor) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)


@decomposes(aten.clamp_min.Tensor)
def clamp_min(x: Tensor, min: Tensor) -> Tensor:
    """The translation ignores a scalar bound that is NaN."""
    return torch.maximum(x, min)


@decomposes(aten.clamp_max.Tensor)
def clamp_max(x: Tensor, max: Tensor) -> Tensor:
    return torch.minimum(x, max)


@builds("Clip")
def _clip_on_one_side(b: Builder, node: ir.Node) -> ir.Value | None:
    """A missing bound stands for the largest finite number, which would clip an infinity."""
    bounds, dtype = [q.optional(node, 1), q.optional(node, 2)], input_type(node)
    if all(bounds) or dtype is None or not dtype.is_floating_point():
        return None
    low, high = bounds[0] or b.const(-math.inf, dtype), bounds[1] or b.const(math.inf, dtype)
    return b.Clip(node.inputs[0], low, high)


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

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

from export_model.exporters.translations.deferred import input_type, lowers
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
    """Test the reciprocal too, since only a division tells the two zeros apart."""
    return (x < 0) | (x.reciprocal() < 0) if x.is_floating_point() else x < 0


@decomposes(aten.sign.default)
def sign(x: Tensor) -> Tensor:
    """Return 0 for NaN, as PyTorch does."""
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype) if x.is_floating_point() else NotImplemented


@decomposes(aten.heaviside.default)
def heaviside(x: Tensor, values: Tensor) -> Tensor:
    return torch.where(x == 0, values, (x > 0).to(x.dtype))


@decomposes(aten.logit.default)
def logit(x: Tensor, eps: float | None = None) -> Tensor:
    """Clamp by comparisons, since onnxscript's clamping turns NaN into a number."""
    if eps is None:
        return NotImplemented
    return torch.where(x < eps, eps, torch.where(x > 1 - eps, 1 - eps, x)).logit()


@decomposes(aten.atan2.default, prims.atan2.default)
def atan2(y: Tensor, x: Tensor) -> Tensor:
    """Let the sign of a zero pick the side of an axis, as in C."""
    if not (y.is_floating_point() and x.dtype == y.dtype):
        dtype = torch.result_type(y, x)
        y, x = (value.to(dtype if dtype.is_floating_point else torch.float32) for value in (y, x))
    rise, run = y.abs(), x.abs()
    # Two zeros and two infinities have no quotient.
    angle = torch.where(rise == run, (rise != 0).to(y.dtype), rise / run).atan()
    angle = torch.where(signbit(x), math.pi - angle, angle)
    return angle * (1 - 2 * signbit(y).to(y.dtype))


@decomposes(aten.angle.default)
def angle(x: Tensor) -> Tensor:
    if not x.is_floating_point():
        return NotImplemented
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)


# onnxscript's translations ignore a scalar bound that is NaN.
decomposes(aten.clamp_min.Tensor)(torch.maximum)
decomposes(aten.clamp_max.Tensor)(torch.minimum)


@lowers("Clip")
def _clip_on_one_side(b: Builder, node: ir.Node) -> ir.Value | None:
    """Make a missing bound infinite. By default it is finite, and would clip an infinity."""
    bounds, dtype = [q.optional(node, 1), q.optional(node, 2)], input_type(node)
    if all(bounds) or dtype is None or not dtype.is_floating_point():
        return None
    low, high = bounds[0] or b.const(-math.inf, dtype), bounds[1] or b.const(math.inf, dtype)
    return b.Clip(node.inputs[0], low, high)


@decomposes(prims.scalar_tensor.default)
def scalar_tensor(number: Any, *, dtype: Any = None, device: object = None) -> Tensor:
    return torch.scalar_tensor(number, dtype=dtype)


@translates(aten.scalar_tensor.default)
def _scalar(number: Any, dtype: int = -1, *_: object, **__: object) -> ir.Value:
    """Keep the digits of a float64 scalar, which onnxscript would round to float32 first."""
    if dtype == ir.DataType.DOUBLE and isinstance(number, float):
        return op.Constant(value=ir.tensor(np.float64(number)))
    return aten_scalar_tensor(number, dtype)


@decomposes(prims.hypot.default)
def hypot(x: Tensor, y: Tensor) -> Tensor:
    """Work from the ratio of the two, since a square could overflow."""
    large, small = torch.maximum(x.abs(), y.abs()), torch.minimum(x.abs(), y.abs())
    ratio = torch.where(large == small, 1, small / large)
    return large * (1 + ratio * ratio).sqrt()


def _floor_log2(magnitude: Tensor) -> Tensor:
    """Return the exponent e of float64 values, with 2**e <= magnitude < 2**(e + 1)."""
    guess = magnitude.log2().floor()
    return guess + (magnitude >= 2 ** (guess + 1)).double() - (magnitude < 2**guess).double()


@decomposes(aten.frexp.Tensor)
def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    exponent = torch.where(x.isfinite() & (x != 0), _floor_log2(x.double().abs()) + 1, 0)
    return (x.double() / 2**exponent).to(x.dtype), exponent.int()


@decomposes(prims.nextafter.default)
def nextafter(x: Tensor, target: Tensor) -> Tensor:
    if x.dtype != torch.float32:
        return NotImplemented
    start, limits = x.double().clamp(-(2.0**128), 2.0**128), torch.finfo(x.dtype)
    direction = (target > x).double() - (target < x).double()
    # Just below a power of two, the numbers are half as far apart as above it.
    probe = (start + direction * start.abs() * limits.eps / 4).abs().clamp(min=limits.tiny)
    moved = start + direction * 2 ** _floor_log2(probe) * limits.eps
    return torch.where(target != target, target, moved.to(x.dtype))


@decomposes(aten.log1p.default)
def log1p(x: Tensor) -> Tensor:
    """Add back, near 0, what the rounding of 1 + x lost."""
    if not x.is_floating_point():
        return NotImplemented
    rounded = 1 + x
    return rounded.log() + torch.where(x.abs() < 0.5, (x - (rounded - 1)) / rounded, 0)


@decomposes(aten.expm1.default)
def expm1(x: Tensor) -> Tensor:
    """Use tanh near 0, where `exp(x) - 1` would cancel."""
    if not x.is_floating_point():
        return NotImplemented
    power = x.exp()
    return torch.where(x.abs() < 0.5, (x / 2).tanh() * (power + 1), power - 1)


@decomposes(aten.log_sigmoid.default)
def log_sigmoid(x: Tensor) -> Tensor:
    """Avoid `log(sigmoid(x))`, which would be -inf from -17 down."""
    return x.clamp(max=0) - (-x.abs()).exp().log1p()


@replaces(torch.equal, torch.Tensor.equal)
def equal(input: Tensor, other: Tensor) -> Any:
    return input.shape == other.shape and (input == other).all().item()


@replaces(torch.allclose, torch.Tensor.allclose)
def allclose(*args: Any, **kwargs: Any) -> Any:
    return torch.isclose(*args, **kwargs).all().item()


@decomposes(aten.erfinv.default, prims.erf_inv.default)
def erfinv(x: Tensor) -> Tensor:
    """Refine Winitzki's estimate by Newton's method on erf's series. ONNX's Erf is too rough."""
    abs_x = x.double().abs()
    logarithm, a = ((1 - abs_x) * (1 + abs_x)).log(), 0.147
    middle = 2 / (math.pi * a) + logarithm / 2
    root = ((middle * middle - logarithm / a).sqrt() - middle).clamp(min=0).sqrt()
    odd = torch.arange(1, 141, 2, dtype=torch.float64)
    for _ in range(3):
        square = (root * root).clamp(min=1e-300)
        terms = ((2 * square).log().unsqueeze(-1) * (odd // 2) - odd.log().cumsum(0)).exp()
        root = root - root * terms.sum(-1) + abs_x * square.exp() * (math.sqrt(math.pi) / 2)
    result = x.sign() * torch.where(abs_x == 1, math.inf, torch.where(abs_x > 1, math.nan, root))
    return result.to(x.dtype if x.is_floating_point() else torch.get_default_dtype())

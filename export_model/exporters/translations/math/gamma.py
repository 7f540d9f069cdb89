"""The gamma function's family and Bessel's I0, for which ONNX has no op.

Each is a series of a fixed length in float64, and is right to float32's precision.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from export_model.exporters.translations.tables import aten, decomposes, prims

_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66}
_SHIFT = 10
"""The asymptotic series start this far above the argument, and a recurrence comes back down."""


def _in_float64(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Decorate a function so that it gets its last argument in float64, and casts back."""

    def compute(*args: Any) -> Tensor:
        *others, x = args
        dtype = x.dtype if x.is_floating_point() else torch.get_default_dtype()
        return function(*others, x.double()).to(dtype)

    return compute


def _increments(x: Tensor, count: int) -> Tensor:
    """Return x, x + 1 and so on, along a new last axis."""
    return x.unsqueeze(-1) + torch.arange(count, dtype=x.dtype)


def _angle(x: Tensor) -> Tensor:
    """Return pi * x modulo pi, so that it is exactly 0 at a pole."""
    return math.pi * (x - x.round())


@decomposes(aten.lgamma.default, prims.lgamma.default)
@_in_float64
def lgamma(x: Tensor) -> Tensor:
    positive = torch.where(x < 0, 1 - x, x)
    z = positive + _SHIFT
    series = sum(b / (k * (k - 1)) * z ** (1 - k) for k, b in _BERNOULLI.items())
    result = (z - 0.5) * z.log() - z + math.log(2 * math.pi) / 2 + series
    result = result - _increments(positive, _SHIFT).log().sum(-1)
    reflected = math.log(math.pi) - _angle(x).sin().abs().log() - result
    return torch.where(x.isinf(), math.inf, torch.where(x < 0, reflected, result))


def _polygamma_of_positive(order: int, x: Tensor) -> Tensor:
    z, factorial = x + _SHIFT, math.factorial
    first = factorial(order - 1) * z**-order if order else -z.log()
    series = sum(
        b * factorial(k + order - 1) / factorial(k) * z ** -(k + order)
        for k, b in _BERNOULLI.items()
    )
    near = (_increments(x, _SHIFT) ** -(order + 1)).sum(-1) + z ** -(order + 1) / 2
    return (-1) ** (order + 1) * (first + series + factorial(order) * near)


@decomposes(aten.polygamma.default)
@_in_float64
def polygamma(order: int, x: Tensor) -> Tensor:
    """Use reflection below 0. That needs a derivative of the cotangent, a polynomial in it."""
    polynomial = np.polynomial.Polynomial([0, 1])
    for _ in range(order):
        polynomial = polynomial.deriv() * np.polynomial.Polynomial([-1, 0, -1])
    cotangent = (math.pi / 2 - _angle(x)).sin() / _angle(x).sin()
    derivative = sum(float(c) * cotangent**power for power, c in enumerate(polynomial.coef) if c)
    result = _polygamma_of_positive(order, torch.where(x < 0, 1 - x, x))
    reflected = (-1) ** order * result - math.pi ** (order + 1) * derivative
    if order == 0:
        reflected = torch.where(x == x.round(), math.nan, reflected)
        result = torch.where(x == 0, -1 / x, result)  # the sign of 0 decides that of infinity
    return torch.where(x < 0, reflected, result)


@decomposes(aten.digamma.default, prims.digamma.default)
def digamma(x: Tensor) -> Tensor:
    return polygamma(0, x)


@decomposes(aten.i0.default, prims.bessel_i0.default)
@_in_float64
def i0(x: Tensor) -> Tensor:
    """Average exp(x cos t) over t in [0, pi]. 32 points suffice until float32 overflows."""
    angles = (torch.arange(32, dtype=x.dtype) + 0.5) * (math.pi / 32)
    return (x.unsqueeze(-1) * (math.pi / 2 - angles).sin()).exp().mean(-1)

"""Rounded division, remainders and integer powers, exact at any magnitude.

onnxscript divides integers in float32, and takes a remainder as `x - floor(x / y) * y`.
onnxruntime raises integers to a power in float64.
"""

from __future__ import annotations

from typing import Any

import onnx_ir as ir
from onnxscript import opset20 as op
from onnxscript.function_libs.torch_lib.ops import core

from export_model.exporters.translations.deferred import constant_scalar, lowers
from export_model.exporters.translations.tables import aten, prims, translates
from export_model.graph import query as q
from export_model.graph.builder import Builder, retype

_LARGEST_BIT = 62


def _as_values(x: Any, y: Any) -> list[Any]:
    """Return both operands as ONNX values. One may be a Python number."""
    like = x if isinstance(x, ir.Value) else y
    return [arg if isinstance(arg, ir.Value) else _constant(arg, like) for arg in (x, y)]


def _constant(number: float, like: Any) -> ir.Value:
    constant = op.Constant(value=ir.tensor(number, dtype=like.dtype))
    retype(constant, like.dtype)
    return constant


def _signs_differ(rest: ir.Value, y: ir.Value) -> ir.Value:
    """Tell whether a truncated remainder is not 0, and has another sign than the divisor."""
    return op.Less(op.Mul(rest, op.Sign(y)), _constant(0, y))


@translates(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
@translates(prims.remainder.default)
def remainder(x: Any, y: Any) -> ir.Value:
    x, y = _as_values(x, y)
    if x.dtype.is_integer():
        return op.Mod(x, y)
    rest = op.Mod(x, y, fmod=1)
    return op.Where(_signs_differ(rest, y), op.Add(rest, y), rest)


@translates(aten.floor_divide.default)
def floor_divide(x: Any, y: Any) -> ir.Value:
    """Round down as Python does, where `1.0 // 0.1` is 9."""
    x, y = _as_values(x, y)
    if x.dtype.is_integer():
        return core.aten_floor_divide(x, y)
    rest = op.Mod(x, y, fmod=1)
    below = op.Cast(_signs_differ(rest, y), to=x.dtype)
    quotient = op.Round(op.Sub(op.Div(op.Sub(x, rest), y), below))
    return op.Where(op.Equal(y, _constant(0, y)), op.Div(x, y), quotient)


@translates(aten.div.Tensor_mode, aten.div.Scalar_mode)
def divide(x: Any, y: Any, rounding_mode: str | None = None) -> ir.Value:
    x, y = _as_values(x, y)
    if rounding_mode == "floor":
        return floor_divide(x, y)
    if rounding_mode == "trunc" and x.dtype.is_integer():
        return op.Div(x, y)
    return core.aten_div_mode(x, y, rounding_mode)


@lowers("Pow")
def _integer_power(b: Builder, node: ir.Node) -> ir.Value | None:
    """Raise integers to a power by repeated squaring, which wraps around as PyTorch's does."""
    result, (base, exponent) = node.outputs[0], q.operands(node)
    if result.dtype is None or not result.dtype.is_integer() or constant_scalar(base) == 2:
        return None
    if (count := constant_scalar(exponent)) is None:
        power = _power_by_loop(b, b.cast(base, q.INT64), b.cast(exponent, q.INT64))
        return b.cast(power, result.dtype)
    if count < 2 or q.rank(exponent):
        return None
    power = base
    for bit in f"{int(count):b}"[1:]:
        power = b.Mul(power, power)
        power = b.Mul(power, base) if bit == "1" else power
    return power


def _power_by_loop(b: Builder, base: ir.Value, exponent: ir.Value) -> ir.Value:
    """Emit a Loop over the bits of the largest exponent."""
    one, two, magnitude = b.const(1), b.const(2), b.Abs(exponent)
    bits = b.const([1 << bit for bit in range(_LARGEST_BIT + 1)])
    reached = b.cast(b.LessOrEqual(bits, b.ReduceMax(magnitude, keepdims=0)), q.INT64)

    def step(b: Builder, power: ir.Value, square: ir.Value, rest: ir.Value) -> list[ir.Value]:
        factor = b.Where(b.Equal(b.Mod(rest, two), one), square, one)
        return [b.Mul(power, factor), b.Mul(square, square), b.Div(rest, two)]

    start = b.Add(b.Mul(b.Mul(base, magnitude), b.const(0)), one)
    power = b.repeat(b.ReduceSum(reached, keepdims=0), step, start, base, magnitude)[0]
    is_fraction = b.And(b.Less(exponent, b.const(0)), b.Not(b.Equal(b.Abs(base), one)))
    return b.Where(is_fraction, b.const(0), power)

"""Fake quantization, and PT2E's `quantized_decomposed` ops, as QuantizeLinear and DequantizeLinear.

Each is decomposed into our own `quantize` and `dequantize`. A range narrower than its type, such as
0 to 127, becomes a Clip of the integers, which leaves the layer before it next to its
QuantizeLinear. Opset 20 has those ops only for 8 bits and integer zero points, so any other
quantizer is written in arithmetic.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
import torch.ao.quantization.quantize_fx  # it defines the `quantized_decomposed` ops
from onnx_ir.tensor_adapters import from_torch_dtype
from onnxscript import opset20 as op
from torch import Tensor

from export_model.exporters.translations.deferred import lowers
from export_model.exporters.translations.shapes import along
from export_model.exporters.translations.tables import (
    aten,
    composite,
    decomposes,
    define_op,
    translates,
)
from export_model.graph.builder import Builder
from export_model.graph.composite_ops import define

_8_BIT = (torch.uint8, torch.int8)
_decomposed = torch.ops.quantized_decomposed


class Quantizer(NamedTuple):
    """A mapping of floats to the integers from `low` to `high`."""

    scale: Tensor
    """A scalar, or a vector along `axis`. So is the zero point."""
    zero_point: Tensor
    axis: int
    low: int
    high: int

    @classmethod
    def per_tensor(cls, scale: Any, zero_point: Any, low: int, high: int) -> Quantizer:
        """Take numbers, or tensors of one element."""

        def scalar(value: Any, dtype: torch.dtype) -> Tensor:
            is_tensor = isinstance(value, Tensor)
            return (
                value.reshape(()).to(dtype)
                if is_tensor
                else torch.scalar_tensor(value, dtype=dtype)
            )

        return cls(scalar(scale, torch.float32), scalar(zero_point, torch.int32), 0, low, high)

    @property
    def dtype(self) -> torch.dtype:
        """The smallest type that holds the range."""
        types = (*_8_BIT, torch.int16, torch.int32)
        fitting = (
            x for x in types if torch.iinfo(x).min <= self.low <= self.high <= torch.iinfo(x).max
        )
        return next(fitting, torch.int64)

    def broadcast(self, rank: int) -> tuple[Tensor, Tensor]:
        """Return the scale and the zero point, in shapes that suit a tensor of this rank."""
        scale, zero_point = (along(x, self.axis, rank) if x.ndim else x for x in self[:2])
        return scale, zero_point

    def quantize(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        axis = self.axis % max(x.ndim, 1)
        return QUANTIZE(x, *self._replace(axis=axis), dtype or self.dtype)

    def dequantize(self, integers: Tensor) -> Tensor:
        if integers.dtype not in _8_BIT or self.zero_point.is_floating_point():
            return self.dequantize_in_arithmetic(integers)
        axis = self.axis % max(integers.ndim, 1)
        return DEQUANTIZE(integers, self.scale.float(), self.zero_point.to(integers.dtype), axis)

    def dequantize_in_arithmetic(self, integers: Tensor) -> Tensor:
        """Use plain ops, which onnxruntime folds at load if they are on a weight."""
        scale, zero_point = self.broadcast(integers.ndim)
        return (integers.float() - zero_point.float()) * scale.float()

    def fake_quantize(self, x: Tensor) -> Tensor:
        result = self.dequantize(self.quantize(x))
        return result if result.dtype == x.dtype else result.to(x.dtype)


def _quantize(
    x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, low: int, high: int, dtype: torch.dtype
) -> Tensor:
    """Multiply by the inverse, as PyTorch does. A symmetric weight's extreme is exactly a tie."""
    scale, zero_point = Quantizer(scale, zero_point, axis, low, high).broadcast(x.ndim)
    steps = x * (1 / scale)
    is_fraction = zero_point.is_floating_point()
    rounded = (steps + zero_point).round() if is_fraction else steps.round() + zero_point
    return rounded.double().clamp(low, high).to(dtype)


QUANTIZE = define_op(
    "quantize(Tensor x, Tensor scale, Tensor zero_point, int axis, int low, int high, "
    "ScalarType dtype) -> Tensor",
    _quantize,
    lambda x, *args: torch.empty_like(x, dtype=args[-1]),
)
DEQUANTIZE = define_op(
    "dequantize(Tensor x, Tensor scale, Tensor zero_point, int axis) -> Tensor",
    lambda x, *args: Quantizer(*args, 0, 0).dequantize_in_arithmetic(x),  # type: ignore[call-arg]
    lambda x, *_: torch.empty_like(x, dtype=torch.float32),
)


def _constants(dtype: ir.DataType, *numbers: Any) -> list[Any]:
    return [op.Constant(value=ir.tensor(np.asarray(n, dtype.numpy()))) for n in numbers]


@translates(QUANTIZE)
def _translate_quantize(
    x: Any, scale: Any, zero_point: Any, axis: int, low: int, high: int, dtype: Any
) -> ir.Value:
    to = from_torch_dtype(dtype) if isinstance(dtype, torch.dtype) else ir.DataType(dtype)
    is_fraction, is_per_channel = zero_point.dtype.is_floating_point(), len(scale.shape) > 0
    if to.bitwidth == 8 and not is_fraction and x.dtype == ir.DataType.FLOAT:
        scale, zero_point = op.Cast(scale, to=x.dtype), op.Cast(zero_point, to=to)
        integers = op.QuantizeLinear(x, scale, zero_point, axis=axis if is_per_channel else 1)
        return (
            integers
            if (low, high) == (to.min, to.max)
            else op.Clip(integers, *_constants(to, low, high))
        )
    scale, zero_point = op.Cast(scale, to=x.dtype), op.Cast(zero_point, to=x.dtype)
    if is_per_channel:
        (shape,) = _constants(ir.DataType.INT64, [-1] + [1] * (len(x.shape) - 1 - axis))
        scale, zero_point = op.Reshape(scale, shape), op.Reshape(zero_point, shape)
    steps = op.Mul(x, op.Reciprocal(scale))
    rounded = (
        op.Round(op.Add(steps, zero_point)) if is_fraction else op.Add(op.Round(steps), zero_point)
    )
    return op.Cast(op.Clip(rounded, *_constants(x.dtype, low, high)), to=to)


@translates(DEQUANTIZE)
def _translate_dequantize(x: Any, scale: Any, zero_point: Any, axis: int) -> ir.Value:
    return op.DequantizeLinear(x, scale, zero_point, axis=axis if len(scale.shape) else 1)


def _learned(scale: Tensor, zero_point: Tensor, axis: int | None, low: int, high: int) -> Quantizer:
    zero_point = zero_point.round().clamp(low, high).int()
    if axis is None:
        return Quantizer.per_tensor(scale, zero_point, low, high)
    return Quantizer(scale, zero_point, axis, low, high)


def _fused(*args: Any) -> Quantizer:
    """Take the arguments of the op that observes too, after its input."""
    scale, zero_point, _, low, high, axis = args[4:10]
    if any(args[10:11]):  # it is per channel
        return Quantizer(scale, zero_point, axis, low, high)
    return Quantizer.per_tensor(scale, zero_point, low, high)


FAKE_QUANTIZERS: dict[Any, Callable[..., Quantizer]] = {
    aten.fake_quantize_per_tensor_affine.default: Quantizer.per_tensor,
    aten.fake_quantize_per_tensor_affine.tensor_qparams: Quantizer.per_tensor,
    aten.fake_quantize_per_channel_affine.default: Quantizer,
    aten._fake_quantize_learnable_per_tensor_affine.default: (
        lambda scale, zero_point, low, high, *_: _learned(scale, zero_point, None, low, high)
    ),
    aten._fake_quantize_learnable_per_channel_affine.default: lambda *args: _learned(*args[:5]),
}
"""For each op that quantizes and dequantizes its first argument, its quantizer from the others."""
FAKE_QUANTIZERS_WITH_MASK: dict[Any, Callable[..., Quantizer]] = {
    aten.fake_quantize_per_tensor_affine_cachemask.default: Quantizer.per_tensor,
    aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default: (
        lambda scale, zero_point, _, low, high: Quantizer.per_tensor(scale, zero_point, low, high)
    ),
    aten.fake_quantize_per_channel_affine_cachemask.default: Quantizer,
    aten._fused_moving_avg_obs_fq_helper.default: _fused,
}
"""The kernels behind them, whose second result is for the gradient."""
QUANTIZERS: dict[Any, Callable[..., Quantizer]] = {
    _decomposed.quantize_per_tensor.default: Quantizer.per_tensor,
    _decomposed.quantize_per_tensor.tensor: Quantizer.per_tensor,
    _decomposed.quantize_per_channel.default: Quantizer,
}
"""The same for the ops that give integers. Their last argument, which is left out, is the type."""


def _fake_quantize(quantizer: Callable[..., Quantizer], x: Tensor, *args: Any) -> Tensor:
    return quantizer(*args).fake_quantize(x)


def _to_integers(quantizer: Callable[..., Quantizer], x: Tensor, *args: Any) -> Tensor:
    return quantizer(*args[:-1]).quantize(x, args[-1])


for _op, _quantizer in FAKE_QUANTIZERS.items():
    decomposes(_op)(functools.partial(_fake_quantize, _quantizer))
for _op, _quantizer in QUANTIZERS.items():
    decomposes(_op)(functools.partial(_to_integers, _quantizer))


@decomposes(aten.fused_moving_avg_obs_fake_quant.default)
def fused_fake_quantize(x: Tensor, *args: Any) -> Tensor:
    """Leave out the observer. One that is on makes the model keep state, which is refused."""
    is_enabled = args[1].reshape(()) != 0
    return torch.where(is_enabled, _fused(*args).fake_quantize(x), x)


@decomposes(_decomposed.dequantize_per_tensor.default, _decomposed.dequantize_per_tensor.tensor)
def dequantize_per_tensor(x: Tensor, *args: Any, out_dtype: Any = None) -> Tensor:
    return Quantizer.per_tensor(*args[:4]).dequantize(x).to(out_dtype or torch.float32)


@decomposes(_decomposed.dequantize_per_channel.default)
def dequantize_per_channel(
    x: Tensor, scale: Tensor, zero_point: Tensor | None, *args: Any, out_dtype: Any = None
) -> Tensor:
    zero_point = torch.zeros_like(scale, dtype=x.dtype) if zero_point is None else zero_point
    return Quantizer(scale, zero_point, *args[:3]).dequantize(x).to(out_dtype or torch.float32)


def _choose(
    x: Tensor, low: int, high: int, least_scale: float, eps: float
) -> tuple[Tensor, Tensor]:
    least, most = x.amin().clamp(max=0), x.amax().clamp(min=0)
    scale = (most - least) / float(high - low)
    zero_point = low - (least / scale.clamp(min=eps)).round()
    return scale.clamp(min=least_scale), zero_point.int()


choose_from_range = define_op(
    "choose_from_range(Tensor x, int low, int high, float least_scale, float eps) "
    "-> (Tensor, Tensor)",
    _choose,
    lambda x, *_: (x.new_empty(()), x.new_empty((), dtype=torch.int32)),
)
"""Gives the scale and the zero point that cover a tensor."""


@translates(choose_from_range)
def _translate_choose(x: Any, low: int, high: int, least_scale: float, eps: float) -> Any:
    zero, first, steps, smallest, tiny = _constants(x.dtype, 0, low, high - low, least_scale, eps)
    least = op.Min(composite.Least(x), zero)
    scale = op.Div(op.Sub(op.Max(composite.Most(x), zero), least), steps)
    zero_point = op.Sub(first, op.Round(op.Div(least, op.Max(scale, tiny))))
    return op.Max(scale, smallest), op.Cast(zero_point, to=ir.DataType.INT32)


@lowers(define("Least", "x"), define("Most", "x"))
def _plain_extreme(b: Builder, node: ir.Node) -> ir.Value:
    """A ReduceMax from a translation would get further passes over the tensor, to propagate NaN."""
    return b.op("ReduceMin" if node.op_type == "Least" else "ReduceMax", node.inputs[0], keepdims=0)


@decomposes(_decomposed.choose_qparams.tensor)
def choose_qparams(x: Tensor, low: int, high: int, eps: float, _: object) -> tuple[Tensor, Tensor]:
    scale, zero_point = choose_from_range(x, low, high, eps, eps)
    return scale.double().reshape(1), zero_point.long().reshape(1)

"""Emulations of WebGPU's fp16 kernels, which round after nearly every step.

The steps are those of the shaders that release 0.4 of the plugin generates.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.builder import Builder, typed_like
from export_model.passes.lowering.group_norm import moments
from export_model.providers import running_sums
from export_model.providers.kernels import rounded

MEANS = ops.names("AveragePool GlobalAveragePool ReduceMean")
_LANES = 64
"""A reduction keeps this many running sums."""
_ATTENTION_ROUNDINGS = 20
"""A result of GroupQueryAttention errs at most like one that is rounded this many times."""
_ERF_SLOPE = 0.3275911
_ERF_POLYNOMIAL = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
"""Abramowitz and Stegun's formula 7.1.26."""


class _InFp16:
    """A builder whose constants and results are all rounded."""

    def __init__(self, b: Builder) -> None:
        self._b = b

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        return functools.partial(self._op, op_type)

    def _op(self, op_type: str, *inputs: object) -> ir.Value:
        operands = (float(np.float16(x)) if isinstance(x, float) else x for x in inputs)
        return rounded(self._b, self._b.op(op_type, *operands))


def _exp(b: Builder, x: ir.Value) -> ir.Value:
    """Emulate Exp. A GPU raises 2 to a power, which it rounds first."""
    return rounded(b, b.Exp(b.Mul(_InFp16(b).Mul(x, 1 / math.log(2)), math.log(2))))


def _erf(b: Builder, x: ir.Value) -> ir.Value:
    half, size = _InFp16(b), b.Abs(x)
    t = half.Reciprocal(half.Add(half.Mul(size, _ERF_SLOPE), 1.0))
    total = half.Mul(t, _ERF_POLYNOMIAL[0])
    for coefficient in _ERF_POLYNOMIAL[1:]:
        total = half.Mul(half.Add(total, coefficient), t)
    tail = half.Mul(total, _exp(b, b.Neg(half.Mul(size, size))))
    return b.Mul(b.Sign(x), half.Sub(1.0, tail))


def _tanh(b: Builder, x: ir.Value) -> ir.Value:
    half = _InFp16(b)
    decay = _exp(b, b.Mul(b.Abs(x), -2.0))
    return b.Mul(b.Sign(x), half.Div(half.Sub(1.0, decay), half.Add(decay, 1.0)))


def _gelu(b: Builder, node: ir.Node) -> ir.Value:
    half, x = _InFp16(b), q.operand(node, 0)
    if q.attr(node, "approximate", "none") == "none":
        sigmoid = _erf(b, half.Mul(x, 0.5**0.5))
    else:
        slope = (2 / math.pi) ** 0.5
        sigmoid = _tanh(b, half.Mul(x, half.Add(half.Mul(half.Mul(x, 0.044715 * slope), x), slope)))
    return b.Mul(b.Mul(x, 0.5), half.Add(sigmoid, 1.0))


def _sigmoid(b: Builder, node: ir.Node) -> ir.Value:
    """Emulate the Sigmoid of a fused SiLU, which takes a small result as 1 minus a large one."""
    half, x = _InFp16(b), q.operand(node, 0)
    large = half.Reciprocal(half.Add(_exp(b, b.Neg(b.Abs(x))), 1.0))
    return b.Where(b.Less(x, 0.0), b.Sub(1.0, large), large)


def _elu(b: Builder, node: ir.Node) -> ir.Value:
    x = q.operand(node, 0)
    negative = b.Mul(_InFp16(b).Sub(_exp(b, x), 1.0), float(q.attr(node, "alpha", 1)))
    return b.Where(b.Less(x, 0.0), negative, x)


def _softplus(b: Builder, node: ir.Node) -> ir.Value:
    half, x = _InFp16(b), q.operand(node, 0)
    return b.Add(b.Relu(x), half.Log(half.Add(_exp(b, b.Neg(b.Abs(x))), 1.0)))


def _hard_sigmoid(b: Builder, node: ir.Node, slope: float) -> ir.Value:
    half = _InFp16(b)
    sloped = half.Mul(node.inputs[0], float(q.attr(node, "alpha", slope)))
    return b.Clip(half.Add(sloped, float(q.attr(node, "beta", 0.5))), 0.0, 1.0)


def _softmax(b: Builder, node: ir.Node) -> ir.Value:
    half, x, axes = _InFp16(b), q.operand(node, 0), [q.attr(node, "axis", -1)]
    powers = _exp(b, half.Sub(x, b.ReduceMax(x, axes)))
    return b.Div(powers, half.ReduceSum(powers, axes))


def _statistics(b: Builder, node: ir.Node, first_axis: int) -> tuple[ir.Value, ir.Value]:
    """Emit a norm's mean and inverse deviation, the only parts that are computed in fp32."""
    x = q.operand(node, 0)
    axes = range(first_axis, 0 if first_axis < 0 else q.rank(x) or 0)
    mean, square = moments(b, x, axes)
    variance = b.Add(b.Sub(square, b.Mul(mean, mean)), float(q.attr(node, "epsilon", 1e-5)))
    return mean, b.Reciprocal(b.Sqrt(variance))


def _layer_norm(b: Builder, node: ir.Node) -> ir.Value:
    half, (x, gamma, *beta) = _InFp16(b), q.operands(node)
    mean, inverse = (rounded(b, value) for value in _statistics(b, node, q.attr(node, "axis", -1)))
    scaled = half.Mul(half.Mul(half.Sub(x, mean), inverse), gamma)
    return b.Add(scaled, *beta) if beta else scaled


def _skip_rms_norm(b: Builder, node: ir.Node) -> ir.Value:
    half, (x, skip, gamma, *bias) = _InFp16(b), q.operands(node)
    total = functools.reduce(half.Add, [x, skip, *bias])
    square = b.Add(b.ReduceMean(b.Mul(total, total), [-1]), float(q.attr(node, "epsilon", 1e-12)))
    return b.Mul(half.Mul(total, half.Reciprocal(b.Sqrt(square))), gamma)


def _cached_attention(b: Builder, node: ir.Node) -> ir.Value | None:
    """Emulate the shader for a few queries. Its scores and their Softmax are fp32.

    It scales the query in fp16, and adds up the weighted values in a tree of short fp16 sums.
    """
    scale, heads = q.attr(node, "scale"), q.attr(node, "num_heads")
    if q.optional(node, 1) is None or not scale:
        return None  # variants that we never emit
    query, attributes = _InFp16(b).Mul(node.inputs[0], float(scale)), q.attrs(node) | {"scale": 1.0}
    twin = b.node(
        node.op_type, query, *node.inputs[1:], domain=node.domain, outputs=3, **attributes
    )
    by_head = b.Reshape(typed_like(twin.outputs[0], node.outputs[0]), [0, 0, heads, -1])
    return b.Reshape(running_sums.with_roundings(b, by_head, _ATTENTION_ROUNDINGS), [0, 0, -1])


def _instance_norm(b: Builder, node: ir.Node) -> ir.Value:
    x, (mean, inverse) = q.operand(node, 0), _statistics(b, node, 2)
    column = [-1] + [1] * ((q.rank(x) or 2) - 2)
    gamma, beta = (b.Reshape(value, column) for value in node.inputs[1:])
    scale = b.Mul(inverse, gamma)
    shift = rounded(b, b.Sub(beta, b.Mul(mean, scale)))
    return b.Add(_InFp16(b).Mul(x, rounded(b, scale)), shift)


def _sum(b: Builder, node: ir.Node) -> ir.Value:
    return running_sums.reduction(b, node, _LANES)


def _mean(b: Builder, node: ir.Node) -> ir.Value:
    """Emulate a mean. Both the sum and the count are fp16, so either can overflow."""
    mean = node.outputs[0] if q.kind(node) == "AveragePool" else _sum(b, node)
    if q.kind(node) == "AveragePool":
        count = b.const(math.prod(q.attr(node, "kernel_shape")), q.FLOAT)
    else:
        count = b.Div(*(b.cast(b.Size(value), q.FLOAT) for value in (node.inputs[0], mean)))
    return b.Div(_InFp16(b).Mul(mean, count), rounded(b, count))


def _cumulative_sum(b: Builder, node: ir.Node) -> ir.Value:
    """Emulate CumSum. Each step loses what it would if all earlier steps had been exact."""
    x, axis, exact = q.operand(node, 0), node.inputs[1], node.outputs[0]
    before = exact if q.attr(node, "exclusive") else b.Sub(exact, x)
    after = b.Add(rounded(b, before), x)
    return b.Add(exact, b.CumSum(b.Sub(rounded(b, after), after), axis, **q.attrs(node)))


EMULATIONS: dict[str, Callable[[Builder, ir.Node], ir.Value | None]] = {
    "CumSum": _cumulative_sum,
    "Elu": _elu,
    "Erf": lambda b, node: _erf(b, q.operand(node, 0)),
    "Exp": lambda b, node: _exp(b, q.operand(node, 0)),
    "Gelu": _gelu,
    "HardSigmoid": lambda b, node: _hard_sigmoid(b, node, 0.2),
    "HardSwish": lambda b, node: b.Mul(node.inputs[0], _hard_sigmoid(b, node, 1 / 6)),
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "ReduceL2": lambda b, node: b.Sqrt(_InFp16(b).Mul(node.outputs[0], node.outputs[0])),
    "ReduceSum": _sum,
    "Sigmoid": _sigmoid,
    "Softmax": _softmax,
    "Softplus": _softplus,
    "Tanh": lambda b, node: _tanh(b, q.operand(node, 0)),
    ops.GROUP_QUERY_ATTENTION: _cached_attention,
    f"{ops.MICROSOFT}.SkipSimplifiedLayerNormalization": _skip_rms_norm,
    **dict.fromkeys(MEANS, _mean),
}

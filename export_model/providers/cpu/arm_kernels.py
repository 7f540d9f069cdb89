"""How onnxruntime's fp16 kernels for ARM round, and which are unsafe whatever the samples show.

Every op that is not named here is computed in fp32, or rounds only its result.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.builder import Builder
from export_model.graph.composite_ops import ATTENTION
from export_model.passes.base import Pass
from export_model.passes.lowering.attention import LowerAttention
from export_model.providers import running_sums
from export_model.providers.kernels import rounded

_LINEAR_OPS = ops.names("Conv Gemm MatMul")
_POOLS = ops.names("AveragePool GlobalAveragePool")
_MAX_ACTIVATION_SUM = 512
"""The longest safe sum of two activations' terms, which may share a sign and so be dropped."""
_ERF_STEP, _TANH_STEP = 2.0**-8, 2.0**-9
"""Rounding to multiples of these errs about as much as the kernels' approximations do."""


class ArmKernels(running_sums.Fp16SumKernels):
    sums_from_bias = True
    margin_db = 5
    """On a long sum of terms that share a sign, the estimate was 4.2 dB too optimistic."""

    def rounds_intermediates(self, node: ir.Node) -> bool:
        return q.kind(node) in _LINEAR_OPS or q.kind(node) in _EMULATIONS

    def unmodelled(self, node: ir.Node) -> bool:
        return q.kind(node) == "AveragePool"

    def decompositions(self) -> list[Pass]:
        return [LowerAttention()]

    def emulate(self, b: Builder, node: ir.Node) -> ir.Value | None:
        if q.kind(node) in _LINEAR_OPS:
            return running_sums.emulate_linear(b, node, self.seed, start=_bias(b, node))
        return _EMULATIONS[q.kind(node)](b, node)

    def hazard(self, node: ir.Node) -> tuple[str, str] | None:
        if q.kind(node) in _POOLS:
            return "sum", f"ARM's {q.kind(node)} would hold its sum in fp16"
        terms = _activation_sum_length(node)
        if not isinstance(terms, int) or terms > _MAX_ACTIVATION_SUM:
            return "sum", "ARM would hold in fp16 a sum that is long, or grows with the input"
        return None

    def largest_running_sum(self, b: Builder, node: ir.Node) -> ir.Value | None:
        if q.kind(node) in _LINEAR_OPS and node.outputs[0].dtype == q.FLOAT:
            return running_sums.sum_bound(b, node)
        return None


def _activation_sum_length(node: ir.Node) -> q.Dim:
    """Return the length of the sum in attention, or in a MatMul of two activations, or else 0."""
    kind = q.kind(node)
    if kind not in (ATTENTION, "Attention", *_LINEAR_OPS):
        return 0
    if kind in _LINEAR_OPS and any(map(q.is_weight, node.inputs[:2])):
        return 0
    dims = q.dims(q.operand(node, 1))
    if not dims:
        return None
    if kind == "Conv":
        sizes = [size for size in dims[1:] if isinstance(size, int)]
        return math.prod(sizes) if len(sizes) == len(dims) - 1 else None
    if kind == ATTENTION:
        return dims[1]
    return dims[-1] if len(dims) == 1 or q.attr(node, "transB") else dims[-2]


def _bias(b: Builder, node: ir.Node) -> ir.Value | None:
    """Return the bias that the running sum starts from. onnxruntime fuses an Add into a MatMul."""
    bias = q.optional(node, 2)
    if q.kind(node) == "MatMul":
        bias = _added_weight(node.outputs[0])
        return None if bias is None else b.cast(bias, q.FLOAT)
    if bias is None:
        return None
    if q.kind(node) == "Gemm":
        return b.Mul(bias, float(q.attr(node, "beta", 1)))
    return b.Reshape(bias, [-1] + [1] * ((q.rank(q.operand(node, 1)) or 2) - 2))


def _added_weight(result: ir.Value) -> ir.Value | None:
    """Return the constant vector that is added to `result`, behind the emulation's Casts."""
    while (cast := q.only_reader(result, "Cast")) is not None:
        result = cast.outputs[0]
    if (add := q.only_reader(result, "Add")) is None:
        return None
    other = q.behind(q.other_operand(add, result), "Cast")
    return other if q.stored(other) is not None and q.rank(other) == 1 else None


def _round_to_multiple(b: Builder, value: ir.Value, step: float) -> ir.Value:
    return b.Mul(b.Round(b.Div(value, step)), step)


def _gelu(b: Builder, node: ir.Node) -> ir.Value:
    x = q.operand(node, 0)
    if q.attr(node, "approximate", "none") == "none":
        sigmoid = _round_to_multiple(b, b.Erf(b.Mul(x, 0.5**0.5)), _ERF_STEP)
    else:
        cubic = b.Mul(x, b.Add(b.Mul(b.Mul(x, x), 0.044715), 1.0))
        sigmoid = _round_to_multiple(b, b.Tanh(b.Mul(cubic, (2 / math.pi) ** 0.5)), _TANH_STEP)
    return b.Mul(b.Mul(x, 0.5), b.Add(sigmoid, 1.0))


def _softmax(b: Builder, node: ir.Node) -> ir.Value:
    """Emulate Softmax, which onnxruntime decomposes, and so subtracts and divides in fp16."""
    x, axes = q.operand(node, 0), [q.attr(node, "axis", -1)]
    powers = b.Exp(rounded(b, b.Sub(x, b.ReduceMax(x, axes))))
    return b.Div(rounded(b, powers), rounded(b, b.ReduceSum(powers, axes)))


def _global_mean(b: Builder, node: ir.Node) -> ir.Value:
    """Emulate GlobalAveragePool, whose one running sum for each channel can overflow."""
    mean = running_sums.reduction(b, node, lanes=1)
    count = b.Div(*(b.cast(b.Size(value), q.FLOAT) for value in (node.inputs[0], mean)))
    return b.Add(mean, running_sums.nan_on_overflow(b, b.Mul(node.outputs[0], count)))


_EMULATIONS: dict[str, Callable[[Builder, ir.Node], ir.Value]] = {
    "Erf": lambda b, node: _round_to_multiple(b, node.outputs[0], _ERF_STEP),
    "Gelu": _gelu,
    "GlobalAveragePool": _global_mean,
    "Softmax": _softmax,
}

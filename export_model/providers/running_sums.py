"""The error of a MatMul or Conv whose kernel adds one term at a time to an fp16 sum.

Following every addition would take a hundred times as long as the op. So the error is
estimated, from three facts:

- An addition errs by up to half of the spacing of fp16 numbers near the running sum. Two sums over
  only the first terms tell how large the running sum is on its way, and whether it overflows.
- What an addition loses is the term's distance from a multiple of that spacing. So a zero loses
  nothing, and a tiny term is lost whole.
- Those losses mostly add up like a random walk. Where the second factor keeps one sign, as the
  values under a Softmax often do, they add up in one direction.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder
from export_model.providers.kernels import Kernels, rounded

_CHECKPOINTS = (0.29, 0.62)
"""Fractions of the terms. They are uneven, so that signs which alternate in blocks do not hide."""
_SPACING = 2.0**-10 * math.sqrt(3 / (8 * math.log(2)))
"""The relative spacing of fp16 numbers, as the RMS over one power of two."""
_MIN_SPACING = 2.0**-24
_PEAK = 2.0
"""How many times larger the running sum may get between checkpoints."""
_TINY = 1e-30


class Fp16SumKernels(Kernels):
    """Kernels that accumulate MatMuls and convolutions in fp16. `seed` varies the estimate."""

    sums_in_fp16 = True
    margin_db = 3

    def __init__(self, seed: int = 0) -> None:
        self.seed = seed

    def with_seeds(self, count: int) -> list[Kernels]:
        return [type(self)(seed) for seed in range(count)]


class _LinearOp:
    """A MatMul or Conv node as a function of its two operands. The second is called the weight."""

    def __init__(self, b: Builder, node: ir.Node) -> None:
        self._b, self._node, self._attributes = b, node, q.attrs(node)
        self.x, self.weight = q.operands(node)[:2]
        if q.kind(node) == "Gemm" and self._attributes.pop("transB", 0):
            self.weight = b.Transpose(self.weight, perm=(1, 0))
        if q.kind(node) == "Gemm" and self._attributes.pop("transA", 0):
            self.x = b.Transpose(self.x, perm=(1, 0))
        if (alpha := self._attributes.pop("alpha", 1)) != 1:
            self.weight = b.Mul(self.weight, float(alpha))

    def __call__(self, x: ir.Value, weight: ir.Value) -> ir.Value:
        return self._b.op(self._node.op_type, x, weight, **self._attributes)

    def unbiased(self) -> ir.Value:
        b, node, bias = self._b, self._node, q.optional(self._node, 2)
        if bias is None:
            return node.outputs[0]
        if q.kind(node) == "Gemm":
            return b.Sub(node.outputs[0], b.Mul(bias, float(q.attr(node, "beta", 1))))
        return b.Sub(node.outputs[0], b.Reshape(bias, [-1] + [1] * (self.rank - 2)))

    @property
    def rank(self) -> int:
        return q.rank(self.weight) or 0

    @property
    def has_known_order(self) -> bool:
        """Whether the order of its terms is known, and each row of x meets one set of weights."""
        if q.kind(self._node) == "Conv":
            return q.static_shape(self.weight) is not None
        known = self.rank > 1 and (q.rank(self.x) or 0) > 1
        return known and q.kind(self._node) in ("Gemm", "MatMul")


def sum_bound(b: Builder, node: ir.Node) -> ir.Value | None:
    """Bound the running sum, in any order, by the sum of the positive or of the negative terms."""
    if len(node.inputs) < 2:
        return None
    linear = _LinearOp(b, node)
    total = linear(b.Abs(linear.x), b.Abs(linear.weight))
    return b.Mul(b.Add(total, b.Abs(linear.unbiased())), 0.5)


def emulate_linear(
    b: Builder, node: ir.Node, seed: int, start: ir.Value | None = None
) -> ir.Value | None:
    """Emit the node's result with an error like its kernel's. The sum begins at `start`, or 0."""
    if len(node.inputs) < 2:
        return None
    linear = _LinearOp(b, node)
    if not linear.has_known_order:
        return b.Add(node.outputs[0], _error_in_any_order(b, node, linear, seed))
    x, weight, is_conv = linear.x, linear.weight, q.kind(node) == "Conv"
    summed = list(range(1, linear.rank)) if is_conv else [-2]
    position = _positions(b, weight, is_conv)

    def sum_until(part: float) -> ir.Value:
        if part == 1:
            total = linear.unbiased()
        else:
            total = linear(x, b.Mul(weight, b.cast(b.Less(position, part), q.FLOAT)))
        return total if start is None else b.Add(total, start)

    spacing, largest = _spacing_and_largest(b, sum_until)

    # Each element of x is measured in the steps that move its row's sums by one spacing.
    row = summed if is_conv else [-1]
    by_output = _rms(b, weight, summed)
    typical = _rms(b, by_output, [0 if is_conv else -1])
    steps = b.Mul(x, b.Div(typical, _rms(b, spacing, row)))
    lost = b.Sub(b.Round(steps), steps)
    is_grouped = q.attr(node, "group", 1) > 1
    one_output = weight if is_grouped else b.Slice(weight, [0], [1], [0 if is_conv else -1])
    ones = b.Add(b.Mul(one_output, 0.0), 1.0)
    sign = b.Div(b.ReduceMean(weight, summed), by_output)
    if is_conv:
        sign = b.Reshape(sign, [-1] + [1] * (linear.rank - 2))
    walk = b.Mul(b.Sqrt(b.Abs(linear(b.Mul(lost, lost), ones))), _noise(b, spacing, seed))
    error = b.Mul(spacing, b.Add(walk, b.Mul(linear(lost, ones), sign)))
    return b.Add(node.outputs[0], b.Add(error, nan_on_overflow(b, b.Mul(largest, _PEAK))))


def reduction(b: Builder, node: ir.Node, lanes: int) -> ir.Value:
    """Emit a sum or a mean whose terms are each rounded to the spacing near their running sum.

    The kernel keeps `lanes` running sums, and adds them up at the end.
    """
    x, attributes = q.operand(node, 0), q.attrs(node)

    def total(terms: ir.Value) -> ir.Value:
        if q.kind(node) == "GlobalAveragePool":
            return b.ReduceSum(terms, list(range(2, q.rank(x) or 0)))
        axes = attributes.get("axes", q.optional(node, 1))
        return b.ReduceSum(terms, axes, noop_with_empty_axes=attributes.get("noop_with_empty_axes"))

    linear_part, walk = b.Div(total(x), float(lanes)), b.Div(total(b.Mul(x, x)), float(lanes))
    spacing = b.Add(
        b.Mul(b.Sqrt(b.Add(b.Mul(linear_part, linear_part), walk)), _SPACING), _MIN_SPACING
    )
    terms = b.Mul(b.Round(b.Div(x, spacing)), spacing)
    return b.op(node.op_type, terms, *node.inputs[1:], **attributes)


def with_roundings(b: Builder, value: ir.Value, count: int) -> ir.Value:
    """Add the error of `count` roundings, of sums as large as the values along the last axis."""
    spacing = b.Mul(_rms(b, value, [-1]), _SPACING * math.sqrt(count / 12))
    return b.Add(value, b.Mul(spacing, _noise(b, b.Add(b.Abs(value), _TINY), seed=0)))


def _error_in_any_order(b: Builder, node: ir.Node, linear: _LinearOp, seed: int) -> ir.Value:
    """Estimate the error in the worst case, where the running sum is half-way to its bound."""
    largest = sum_bound(b, node)
    assert largest is not None
    nonzero = (b.Abs(b.Sign(value)) for value in (linear.x, linear.weight))
    spacing = b.Add(b.Mul(largest, _SPACING / 2), _MIN_SPACING)
    error = b.Mul(b.Mul(spacing, b.Sqrt(b.Div(linear(*nonzero), 12.0))), _noise(b, spacing, seed))
    return b.Add(error, nan_on_overflow(b, largest))


def _positions(b: Builder, weight: ir.Value, is_conv: bool) -> ir.Value:
    """Emit each weight's place in the sum, from 0 to 1. A convolution's channels run fastest."""
    if is_conv:
        _, channels, *window = q.static_shape(weight) or ()
        count = channels * math.prod(window)
        order = np.moveaxis(np.arange(count).reshape(*window, channels), -1, 0)
        return b.const((order + 0.5) / count, q.FLOAT)
    terms = b.cast(b.Squeeze(b.Shape(weight, start=-2, end=-1)), q.FLOAT)
    return b.Unsqueeze(b.Div(b.Range(0.5, terms, 1.0), terms), [1])


def _spacing_and_largest(
    b: Builder, sum_until: Callable[[float], ir.Value]
) -> tuple[ir.Value, ir.Value]:
    """Emit the RMS of the fp16 spacing along the sum, and the largest magnitude at a checkpoint.

    The RMS is by the trapezoid rule. Each sum is used up before the next is made, since one may be
    as large as attention's scores.
    """
    first, second = _CHECKPOINTS

    def weighted_square(total: ir.Value, width: float) -> ir.Value:
        return b.Mul(b.Mul(total, total), _SPACING**2 * width / 2)

    early = b.Abs(sum_until(first))
    squares = weighted_square(early, second)
    late = b.Abs(sum_until(second))
    largest = b.Max(early, late)
    squares = b.Add(squares, weighted_square(late, 1 - first))
    squares = b.Add(squares, weighted_square(sum_until(1), 1 - second))
    return b.Sqrt(b.Add(squares, _MIN_SPACING**2)), largest


def _rms(b: Builder, value: ir.Value, axes: list[int]) -> ir.Value:
    return b.Sqrt(b.Add(b.ReduceMean(b.Mul(value, value), axes), _TINY))


def _noise(b: Builder, value: ir.Value, seed: int) -> ir.Value:
    """Emit repeatable noise of variance 1, made from the low digits of a positive tensor."""
    digits = b.Mul(b.Log(value), 2000.0 + 101 * seed)
    return b.Mul(b.Sub(digits, b.Round(digits)), math.sqrt(12))


def nan_on_overflow(b: Builder, value: ir.Value) -> ir.Value:
    """Emit NaN where the value overflows fp16, and 0 elsewhere."""
    return b.Mul(rounded(b, value), 0.0)

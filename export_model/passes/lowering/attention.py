"""Decompose attention into standard ops.

    Transpose(Softmax(Transpose(q * scale) @ Transpose(k) + bias) @ Transpose(v)) * has_key

`has_key` is 0 for a query whose keys are all masked, where Softmax alone gives NaN or the mean of
V. Masks need no comparison op, which CoreML lacks.
"""

from __future__ import annotations

import math

import ml_dtypes
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.attention import SWAP_HEADS
from export_model.graph.builder import Builder, replace
from export_model.graph.composite_ops import ATTENTION
from export_model.passes.base import NodePass

MASKED = {q.FLOAT: -1e30, q.FLOAT16: -49000.0}
"""What is added to a masked score. It is finite, since tiled kernels give NaN on a tile of -inf.

Attention runs in fp16 only if its scores stay within a quarter of fp16's largest number, 65,504.
The fp16 value is nearly the other three quarters, so the sum cannot overflow.
"""


def mask_of(b: Builder, node: ir.Node) -> ir.Value | None:
    """The node's mask, with the causal triangle merged in."""
    mask = q.optional(node, 3)
    if not q.attr(node, "causal", 0):
        return mask
    queries, keys = (b.arange(b.size(q.operand(node, i), 1)) for i in (0, 1))
    triangle = b.GreaterOrEqual(b.Unsqueeze(queries, [0, 1, 3]), keys)
    if mask is None:
        return triangle
    return b.And(mask, triangle) if mask.dtype == q.BOOL else b.Where(triangle, mask, -math.inf)


def additive(
    b: Builder, mask: ir.Value, dtype: ir.DataType | None, fill: float = -math.inf
) -> tuple[ir.Value, ir.Value]:
    """The mask as a bias for the scores, and `has_key`, of shape [batch, heads, queries, 1].

    In a fully masked row, which allows no key, both are 0. Elsewhere `has_key` is 1.
    """
    assert dtype is not None
    zero = b.const(0, dtype)
    if mask.dtype == q.BOOL:
        has_key = b.ReduceMax(b.cast(mask, dtype), [-1])
        return b.Where(mask, zero, b.Where(b.cast(has_key, q.BOOL), fill, zero)), has_key
    top = b.ReduceMax(mask, [-1])
    # This is `top != -inf` without a comparison. Raising `top` to the lowest finite number changes
    # only -inf, so the difference is -inf in such a row and 0 in any other. Exp gives 0 and 1.
    has_key = b.Exp(b.Sub(top, b.Max(top, float(ml_dtypes.finfo(dtype.numpy()).min))))
    return b.Where(b.cast(has_key, q.BOOL), mask, zero), has_key


def zero_masked_rows(
    b: Builder, node: ir.Node, result: ir.Value, has_key: ir.Value | None
) -> ir.Value:
    """Zero the fully masked rows of a [b, s, h, d] result. A causal triangle alone has none."""
    if has_key is None or q.optional(node, 3) is None:
        return result
    return b.Mul(result, b.Transpose(has_key, perm=SWAP_HEADS))


def attend(
    b: Builder, query: ir.Value, key: ir.Value, value: ir.Value, scale: float, bias: ir.Value | None
) -> ir.Value:
    """Attention on [batch, sequence, heads, size] tensors."""
    query = b.Transpose(query, perm=SWAP_HEADS)
    if scale != 1:
        query = b.Mul(query, float(scale))
    scores = b.MatMul(query, b.Transpose(key, perm=(0, 2, 3, 1)))
    weights = b.Softmax(scores if bias is None else b.Add(scores, bias), axis=-1)
    return b.Transpose(b.MatMul(weights, b.Transpose(value, perm=SWAP_HEADS)), perm=SWAP_HEADS)


class LowerAttention(NodePass):
    name = "lower-attention"
    required = True

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) != ATTENTION:
            return False
        b = Builder(node)
        query, key, value = q.operands(node)[:3]
        mask = mask_of(b, node)
        bias, has_key = (None, None) if mask is None else additive(b, mask, query.dtype)
        result = attend(b, query, key, value, q.attr(node, "scale"), bias)
        replace(node.outputs[0], zero_masked_rows(b, node, result, has_key))
        return True

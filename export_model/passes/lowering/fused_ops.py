"""Decompose onnxruntime's fused ops into standard ops, as their kernels compute them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.passes.base import NodePass
from export_model.passes.lowering.attention import attend
from export_model.passes.lowering.group_norm import moments

_TO_FIRST, _TO_LAST = (0, 3, 1, 2), (0, 2, 3, 1)
Results = Sequence[ir.Value | None]


def _conv(b: Builder, node: ir.Node) -> Results:
    x, weight = (b.Transpose(value, perm=_TO_FIRST) for value in node.inputs[:2])
    return [b.Transpose(b.Conv(x, weight, q.optional(node, 2), **q.attrs(node)), perm=_TO_LAST)]


def _group_norm(b: Builder, node: ir.Node) -> Results:
    x, skip, bias = q.operand(node, 0), q.optional(node, 3), q.optional(node, 4)
    if skip is not None:
        x = b.Add(x, b.Unsqueeze(skip, [1, 2]) if q.rank(skip) == 2 else skip)
    if bias is not None:
        x = b.Add(x, bias)
    last = q.attr(node, "channels_last", 1)
    gamma, beta = (b.Unsqueeze(b.cast(q.operand(node, i), q.FLOAT), [1, 2]) for i in (1, 2))
    first = b.Transpose(x, perm=_TO_FIRST) if last else x
    # The kernel works in fp32, and takes the variance as the mean square less the squared mean.
    wide = b.cast(first, q.FLOAT)
    grouped = b.Reshape(wide, [0, q.attr(node, "groups"), -1])
    mean, square = moments(b, grouped)
    variance = b.Add(b.Sub(square, b.Mul(mean, mean)), float(q.attr(node, "epsilon", 1e-5)))
    normal = b.Reshape(b.Div(b.Sub(grouped, mean), b.Sqrt(variance)), b.Shape(wide))
    y = b.cast(b.Add(b.Mul(normal, gamma), beta), x.dtype)
    y = b.Mul(y, b.Sigmoid(y)) if q.attr(node, "activation") else y
    return [b.Transpose(y, perm=_TO_LAST) if last else y, x]


def _bias_split_gelu(b: Builder, node: ir.Node) -> Results:
    left, right = b.node("Split", b.Add(*node.inputs), outputs=2, axis=-1, num_outputs=2).outputs
    return [b.Mul(left, b.Mul(b.Mul(right, 0.5), b.Add(b.Erf(b.Mul(right, 0.5**0.5)), 1.0)))]


def _bias_add(b: Builder, node: ir.Node) -> Results:
    return [b.Add(b.Add(*node.inputs[:2]), node.inputs[2])]


def _skip_layer_norm(b: Builder, node: ir.Node) -> Results | None:
    if any(value.uses() for value in node.outputs[1:3]):
        return None
    total = b.Add(*node.inputs[:2])
    total = total if q.optional(node, 4) is None else b.Add(total, node.inputs[4])
    epsilon = q.attr(node, "epsilon", 1e-12)
    normalized = b.LayerNormalization(total, node.inputs[2], q.optional(node, 3), epsilon=epsilon)
    return [normalized, None, None, total]


def _attention(b: Builder, node: ir.Node) -> Results | None:
    extras = [q.optional(node, index) for index in (3, 4)] + list(node.inputs[6:])
    if any(extras) or len(node.outputs) > 1 or q.attr(node, "unidirectional"):
        return None  # variants that we never emit

    def unpacked(value: ir.Value) -> list[ir.Value]:
        if q.rank(value) == 5:
            count = int((q.dims(value) or [])[3] or 0)
            return [b.Gather(value, b.const(i), axis=3) for i in range(count)]
        return [b.Reshape(value, [0, 0, q.attr(node, "num_heads"), -1])]

    query, key, value = (part for x in node.inputs[:3] if x is not None for part in unpacked(x))
    scale = q.attr(node, "scale") or 1 / math.sqrt(int((q.dims(query) or [])[3] or 0))
    return [b.Reshape(attend(b, query, key, value, scale, q.optional(node, 5)), [0, 0, -1])]


def _rotary(b: Builder, node: ir.Node) -> Results | None:
    x, rows, *tables = q.operands(node)
    half = q.last_dim(tables[0])
    if any(q.attrs(node).values()) or (q.rank(x), q.rank(rows)) != (3, 2) or type(half) is not int:
        return None  # variants that we never emit
    cos, sin = (b.Unsqueeze(b.Gather(table, rows), [2]) for table in tables)
    by_head = b.Reshape(x, [0, 0, -1, 2 * half])
    low, high = b.node("Split", by_head, outputs=2, axis=-1, num_outputs=2).outputs
    first, second = (
        b.Sub(b.Mul(low, cos), b.Mul(high, sin)),
        b.Add(b.Mul(high, cos), b.Mul(low, sin)),
    )
    return [b.Reshape(b.Concat(first, second, axis=-1), [0, 0, -1])]


_EXPANSIONS: dict[str, Callable[[Builder, ir.Node], Results | None]] = {
    "BiasAdd": _bias_add,
    "BiasSplitGelu": _bias_split_gelu,
    "GroupNorm": _group_norm,
    "MultiHeadAttention": _attention,
    "NhwcConv": _conv,
    "RotaryEmbedding": _rotary,
    "SkipGroupNorm": _group_norm,
    "SkipLayerNormalization": _skip_layer_norm,
}


class ExpandFusedOps(NodePass):
    name = "expand-fused-ops"
    required = True

    def __init__(self, which: Callable[[ir.Node], bool] = lambda node: True) -> None:
        super().__init__()
        self._which = which

    def rewrite(self, node: ir.Node) -> bool:
        if node.domain != ops.MICROSOFT or node.op_type not in _EXPANSIONS or not self._which(node):
            return False
        results = _EXPANSIONS[node.op_type](Builder(node), node)
        for old, new in zip(list(node.outputs), results or (), strict=False):
            if new is not None and node.graph is not None:
                replace(old, new)
        return results is not None

"""Write ops that the CoreML provider refuses in ones that it takes.

    Expand -> Tile          Neg(x) -> x * -1          Abs(x) -> Max(x, -x)
    Flatten -> Reshape      Reciprocal(x) -> 1 / x    Min(a, b) -> -Max(-a, -b)
    Gemm(A, B) -> Gemm(A, Transpose(B), transB=1)

CoreML does take Reciprocal and a plain Gemm, but it adds 1e-4 inside the first, and writes the
second's weights into its program as text. Ops on dynamic shapes are left as they are.
"""

from __future__ import annotations

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.passes.base import NodePass


class RewriteForCoreML(NodePass):
    name = "coreml-ops"

    def rewrite(self, node: ir.Node) -> bool:
        result = _rewritten(Builder(node), node) if node.inputs and not node.domain else None
        if result is not None:
            replace(node.outputs[0], result)
        return result is not None


def _rewritten(b: Builder, node: ir.Node) -> ir.Value | None:
    x = node.inputs[0]
    before, after = q.static_shape(x) if x is not None else None, q.static_shape(node.outputs[0])
    if x is None or before is None or after is None or 0 in after:
        return None
    if node.op_type == "Expand":
        padded = (1,) * (len(after) - len(before)) + before
        repeats = [size // own for size, own in zip(after, padded, strict=True)]
        x = x if padded == before else b.Reshape(x, padded)
        return b.Tile(x, repeats) if max(repeats, default=1) > 1 else x
    if node.op_type == "Flatten":
        return b.Reshape(x, after)
    if x.dtype not in (q.FLOAT, q.FLOAT16):
        return None
    if node.op_type == "Neg":
        return b.Mul(x, -1.0)
    if node.op_type == "Abs":
        return b.Max(x, b.Mul(x, -1.0))
    if node.op_type == "Reciprocal":
        return b.Div(1.0, x)
    if node.op_type == "Min" and len(node.inputs) == 2:
        return b.Mul(b.Max(*(b.Mul(each, -1.0) for each in node.inputs)), -1.0)
    if node.op_type == "Gemm" and not q.attr(node, "transB") and q.is_weight(node.inputs[1]):
        weight = b.Transpose(node.inputs[1], perm=(1, 0))
        return b.Gemm(x, weight, q.optional(node, 2), **q.attrs(node) | {"transB": 1})
    return None

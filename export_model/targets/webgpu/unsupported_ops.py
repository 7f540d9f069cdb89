"""Write ops that WebGPU lacks, or gets wrong, in ops that it has.

    LogSoftmax(x)       ->  (x - top) - Log(ReduceSum(Exp(x - top)))
    ReduceLogSumExp(x)  ->  top + Log(ReduceSum(Exp(x - top)))

The first would run on the CPU, as would Celu, Selu, Sign and Softsign. The second's kernel takes no
`top` out, and overflows from 89 on.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ml_dtypes
import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.builder import Builder, replace, typed_like
from export_model.passes.base import NodePass


def _top(b: Builder, x: ir.Value, axes: Any) -> ir.Value:
    """It is finite, so that a row of -inf gives no NaN."""
    assert x.dtype is not None
    limit = float(ml_dtypes.finfo(x.dtype.numpy()).max)
    return b.Clip(b.ReduceMax(x, axes), -limit, limit)


def _log_softmax(b: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    axes = [q.attr(node, "axis", -1)]
    shifted = b.Sub(x, _top(b, x, axes))
    return b.Sub(shifted, b.Log(b.ReduceSum(b.Exp(shifted), axes)))


def _log_sum_exp(b: Builder, node: ir.Node, x: ir.Value) -> ir.Value | None:
    if q.attr(node, "noop_with_empty_axes"):
        return None
    top = _top(b, x, axes := q.optional(node, 1))
    total = b.ReduceSum(b.Exp(b.Sub(x, top)), axes, **q.attrs(node))
    return b.Add(b.Log(total), b.Reshape(top, b.Shape(total), allowzero=1))


def _celu(b: Builder, node: ir.Node, x: ir.Value) -> ir.Value | None:
    alpha = float(q.attr(node, "alpha", 1))
    return b.Mul(b.Elu(b.Div(x, alpha)), alpha) if alpha > 0 else None


def _selu(b: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    bent = b.Elu(x, alpha=float(q.attr(node, "alpha", 1.6732632)))
    return b.Mul(bent, float(q.attr(node, "gamma", 1.050701)))


def _sign(b: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    return b.Where(b.Less(x, 0.0), b.const(-1, x.dtype), b.Where(b.Greater(x, 0.0), 1.0, x))


_REWRITES: dict[str, Callable[[Builder, ir.Node, ir.Value], ir.Value | None]] = {
    "Celu": _celu,
    "LogSoftmax": _log_softmax,
    "ReduceLogSumExp": _log_sum_exp,
    "Selu": _selu,
    "Sign": _sign,
    "Softsign": lambda b, node, x: b.Div(x, b.Add(b.Abs(x), 1.0)),
}


class RewriteForWebGpu(NodePass):
    name = "webgpu-ops"

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) not in _REWRITES or node.outputs[0].dtype not in ops.KERNEL_TYPES:
            return False
        result = _REWRITES[q.kind(node)](Builder(node), node, q.operand(node, 0))
        if result is not None:
            replace(node.outputs[0], typed_like(result, node.outputs[0]))
        return result is not None

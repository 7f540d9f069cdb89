"""`scaled_dot_product_attention` as one `WholeAttention` node.

The node is built by the same code that fuses attention from MatMul and Softmax nodes.
"""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset20 as op

from export_model.errors import InputError
from export_model.exporters.translations.deferred import lowers
from export_model.exporters.translations.shapes import is_symbolic
from export_model.exporters.translations.tables import aten, composite, replaces, translates
from export_model.graph import query as q
from export_model.graph.attention import emit_attention, repeat_heads
from export_model.graph.builder import Builder, typed_like
from export_model.graph.composite_ops import define


@replaces(torch.nn.functional.scaled_dot_product_attention)
def with_symbolic_scale(*args: Any, scale: Any = None, **kwargs: Any) -> torch.Tensor:
    """Scale the query itself. PyTorch would keep a symbolic scale's traced value, with no guard."""
    if not is_symbolic(scale):
        return NotImplemented
    query = args[0] if args else kwargs.pop("query")
    kwargs["scale"] = 1.0
    return torch.nn.functional.scaled_dot_product_attention(query * scale, *args[1:], **kwargs)


@translates(aten.scaled_dot_product_attention.default)
def scaled_dot_product_attention(
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    attn_mask: ir.Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> ir.Value:
    if dropout_p > 0:
        raise InputError(
            f"The PyTorch model itself is random: it calls attention with dropout_p={dropout_p}, "
            "and PyTorch applies that even in eval mode.",
            "Pass dropout_p=(p if self.training else 0.0).",
        )
    scaled, scale = _with_constant_scale(query, scale)
    inputs = [typed_like(scaled, query), key, value, *([] if attn_mask is None else [attn_mask])]
    return composite.AttentionCall(
        *inputs, scale=scale, causal=int(is_causal), grouped=int(enable_gqa)
    )


def _with_constant_scale(query: Any, scale: Any) -> tuple[Any, float]:
    """Return the query and a constant scale. A scale known only at run time goes into the query."""
    if isinstance(scale, int | float):
        return query, float(scale)
    if scale is not None:
        return op.Mul(query, op.Cast(scale, to=query.dtype)), 1.0
    if isinstance(size := query.shape[-1], int):
        return query, 1 / math.sqrt(size)
    return op.Div(query, op.Sqrt(op.Cast(op.Shape(query, start=-1), to=query.dtype))), 1.0


@lowers(define("AttentionCall", "query key value mask?", floats="scale", ints="causal grouped"))
def _lower(b: Builder, node: ir.Node) -> ir.Value:
    query, *others = q.operands(node)[:3]
    if q.attr(node, "grouped"):
        others = [repeat_heads(b, tensor, query) for tensor in others]
    mask, scale, causal = q.optional(node, 3), q.attr(node, "scale"), q.attr(node, "causal")
    return emit_attention(b, [query, *others], mask, scale, bool(causal))

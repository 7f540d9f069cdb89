"""`scaled_dot_product_attention` as one `WholeAttention` node.

The node is built by the same code that raises written-out attention.
"""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset20 as op

from export_model.errors import InputError
from export_model.exporters.translations.deferred import builds
from export_model.exporters.translations.tables import (
    aten,
    composite,
    is_from_sizes,
    replaces,
    translates,
)
from export_model.graph import query as q
from export_model.graph.attention import repeat_heads, whole_attention
from export_model.graph.builder import Builder, typed_like
from export_model.graph.whole_ops import define


@replaces(torch.nn.functional.scaled_dot_product_attention)
def with_scale_from_sizes(*args: Any, scale: Any = None, **kwargs: Any) -> Any:
    """PyTorch would keep the traced value of such a scale, and record no condition."""
    if not is_from_sizes(scale):
        return NotImplemented
    query = args[0] if args else kwargs.pop("query")
    kwargs["scale"] = 1.0
    return torch.nn.functional.scaled_dot_product_attention(query * scale, *args[1:], **kwargs)


@translates(aten.scaled_dot_product_attention.default)
def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Any:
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
    """A scale that is known only at run time is applied to the query instead."""
    if isinstance(scale, int | float):
        return query, float(scale)
    if scale is not None:
        return op.Mul(query, op.Cast(scale, to=query.dtype)), 1.0
    if isinstance(size := query.shape[-1], int):
        return query, 1 / math.sqrt(size)
    return op.Div(query, op.Sqrt(op.Cast(op.Shape(query, start=-1), to=query.dtype))), 1.0


@builds(define("AttentionCall", "query key value mask?", floats="scale", ints="causal grouped"))
def _build(b: Builder, node: ir.Node) -> ir.Value:
    query, *others = q.operands(node)[:3]
    if q.attr(node, "grouped"):
        others = [repeat_heads(b, tensor, query) for tensor in others]
    mask, scale, causal = q.optional(node, 3), q.attr(node, "scale"), q.attr(node, "causal")
    return whole_attention(b, [query, *others], mask, scale, bool(causal))

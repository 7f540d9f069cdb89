"""Emitting onnxruntime's MultiHeadAttention, for the CPU and CUDA passes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, typed_like
from export_model.graph.ops import MICROSOFT

SUBJECT = "attentions"
DYNAMIC_HEADS = "its number of heads or its head size is dynamic"


class Heads(NamedTuple):
    number: int
    size: int
    value_size: int


def heads_of(node: ir.Node) -> Heads | None:
    query, value = q.dims(q.operand(node, 0)), q.dims(q.operand(node, 2))
    sizes = (*query[2:], value[3]) if query and value else ()
    found = [dim for dim in sizes if isinstance(dim, int)]
    return Heads(*found) if len(found) == 3 else None


def separate(b: Builder, node: ir.Node, heads: Heads, scale: float) -> list[ir.Value]:
    """Query, key and value as [batch, sequence, heads * size], for a fused op with this `scale`.

    The scale must be positive: the op reads 0 as "the default", and flash kernels assume no less.
    """
    tensors, own = q.operands(node)[:3], q.attr(node, "scale")
    if own != scale:
        tensors[0] = b.Mul(tensors[0], float(own / scale))
    sizes = (heads.size, heads.size, heads.value_size)
    return [
        b.Reshape(x, [0, 0, heads.number * size]) for x, size in zip(tensors, sizes, strict=True)
    ]


def bias_inputs(b: Builder, node: ir.Node, bias: ir.Value) -> list[ir.Value | None]:
    """The inputs after the value. The op broadcasts a bias only over the batch and the heads."""
    lengths = (b.size(q.operand(node, index), 1) for index in (0, 1))
    return [None, None, b.Expand(bias, b.vector(1, 1, *lengths))]


def emit(
    b: Builder, node: ir.Node, heads: Heads, inputs: Sequence[ir.Value | None], scale: float
) -> ir.Value:
    """The fused op's result, in the shape of `node`'s."""
    query = q.operand(node, 0)
    fused = b.MultiHeadAttention(*inputs, domain=MICROSOFT, num_heads=heads.number, scale=scale)
    typed_like(fused, query, [*(q.dims(query) or [])[:2], heads.number * heads.value_size])
    return b.Reshape(fused, [0, 0, heads.number, heads.value_size])

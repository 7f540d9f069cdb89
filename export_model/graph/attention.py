"""Adding a `WholeAttention` node, for tensors as PyTorch lays them out.

Ranks, broadcasting and grouped heads are settled here, so that the node always sees
[batch, sequence, heads, size]. The Transposes around it cancel against the model's own.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, typed_like
from export_model.graph.composite_ops import DOMAIN

SWAP_HEADS = (0, 2, 1, 3)
"""Between [batch, heads, sequence, size] and [batch, sequence, heads, size], either way."""


def emit_attention(
    b: Builder,
    tensors: Sequence[ir.Value],
    mask: ir.Value | None,
    scale: float,
    causal: bool = False,
) -> ir.Value:
    """`tensors` are the query, key and value: [..., sequence, size], with ranks that are known."""
    tensors = _broadcast(b, tensors)
    query, rank = tensors[0], q.rank(tensors[0]) or 0
    if mask is not None and (missing := rank - (q.rank(mask) or 0)):
        mask = b.Unsqueeze(mask, list(range(missing)))
    if rank > 4:
        outer = b.Shape(query, end=-3)
        mask = mask and _merge_outer(b, b.Expand(mask, b.Concat(outer, [1, 1, 1], axis=0)))
        result = _at_rank_4(b, [_merge_outer(b, x) for x in tensors], mask, scale, causal)
        return b.Reshape(result, b.Concat(outer, b.Shape(result, start=1), axis=0), allowzero=1)
    if rank < 4:
        added = [0, 1] if rank == 2 else [1]
        mask = mask and b.Unsqueeze(mask, added)
        result = _at_rank_4(b, [b.Unsqueeze(x, added) for x in tensors], mask, scale, causal)
        return b.Squeeze(result, added)
    return _at_rank_4(b, tensors, mask, scale, causal)


def repeat_heads(b: Builder, tensor: ir.Value, query: ir.Value) -> ir.Value:
    """Give a key or value the query's heads. Each of its own serves a run of consecutive ones."""
    shape, heads = q.dims(tensor) or [], (q.dims(query) or [])[-3]
    if shape[-3] in (1, heads):
        return tensor
    wanted, held = b.size(query, -3), b.size(tensor, -3)
    source = b.Div(b.arange(wanted), b.Div(b.vector(wanted), b.vector(held)))
    repeated = b.Gather(tensor, source, axis=len(shape) - 3)
    return typed_like(repeated, tensor, [*shape[:-3], heads, *shape[-2:]])


def _at_rank_4(
    b: Builder, tensors: Sequence[ir.Value], mask: ir.Value | None, scale: float, causal: bool
) -> ir.Value:
    inputs = [b.Transpose(tensor, perm=SWAP_HEADS) for tensor in tensors]
    result = b.WholeAttention(*inputs, mask, domain=DOMAIN, scale=scale, causal=int(causal))
    return b.Transpose(result, perm=SWAP_HEADS)


def _broadcast(b: Builder, tensors: Sequence[ir.Value]) -> Sequence[ir.Value]:
    """The tensors with one shape in all but their last two axes."""
    shapes = [q.dims(tensor) or [] for tensor in tensors]
    if all(q.same_dims(shape[:-2], shapes[0][:-2]) for shape in shapes):
        return tensors
    expanded = tensors
    for other in tensors:
        target = b.Concat(b.Shape(other, end=-2), [1, 1], axis=0)
        expanded = [b.Expand(tensor, target) for tensor in expanded]
    outer = [
        _broadcast_size({shape[axis] for shape in shapes if len(shape) >= -axis})
        for axis in range(-max(map(len, shapes)), -2)
    ]
    return [typed_like(x, x, outer + shape[-2:]) for x, shape in zip(expanded, shapes, strict=True)]


def _broadcast_size(sizes: set[q.Dim]) -> q.Dim:
    wide = sizes - {1} or {1}
    static = [size for size in wide if isinstance(size, int)]
    return static[0] if static else wide.pop() if len(wide) == 1 else None


def _merge_outer(b: Builder, tensor: ir.Value) -> ir.Value:
    """[..., heads, sequence, size] with one batch axis."""
    merged = b.Reshape(tensor, b.Concat([-1], b.Shape(tensor, start=-3), axis=0))
    return typed_like(merged, tensor, [None, *(q.dims(tensor) or [None] * 3)[-3:]])

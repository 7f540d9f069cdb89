"""`scaled_dot_product_attention` as one Attention node, with Transposes around it.

Ranks, broadcasting and grouped heads are settled here, so that the node always sees
[batch, sequence, heads, size]. The Transposes cancel against the model's own.
"""

from __future__ import annotations

import math
from typing import Any

from onnxscript import opset20 as op
from onnxscript.values import Opset

from export_model.errors import InputError
from export_model.graph import query as q
from export_model.graph.ops import DOMAIN

composite = Opset(DOMAIN, 1)
_SWAP = [0, 2, 1, 3]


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
    tensors = [query, key, value]
    shapes = [q.dims(tensor) or [] for tensor in tensors]
    tensors[0], scale = _with_constant_scale(query, shapes[0][-1], scale)
    for i in (1, 2):
        if enable_gqa and shapes[i][-3] not in (1, shapes[0][-3]):
            tensors[i] = _repeat_heads(tensors[i], query, len(shapes[i]))
            shapes[i][-3] = shapes[0][-3]
    tensors = _broadcast(tensors, shapes)
    rank = max(map(len, shapes))
    mask = None if attn_mask is None else _with_rank(attn_mask, len(attn_mask.shape), rank)
    if rank > 4:
        outer = op.Shape(tensors[0], end=-3)
        tensors = [_merge_outer(tensor) for tensor in tensors]
        if mask is not None:
            mask = _merge_outer(op.Expand(mask, op.Concat(outer, _ints(1, 1, 1), axis=0)))
    added = {2: [0, 1], 3: [1]}.get(rank)
    if added:
        tensors = [op.Unsqueeze(tensor, added) for tensor in tensors]
        mask = None if mask is None else op.Unsqueeze(mask, added)
    inputs = [op.Transpose(tensor, perm=_SWAP) for tensor in tensors] + [mask] * (mask is not None)
    result = composite.WholeAttention(*inputs, scale=scale, causal=int(is_causal))
    result = op.Transpose(result, perm=_SWAP)
    if rank > 4:
        return op.Reshape(result, op.Concat(outer, op.Shape(result, start=1), axis=0), allowzero=1)
    return op.Squeeze(result, added) if added else result


def _ints(*values: int) -> Any:
    return op.Constant(value_ints=list(values))


def _with_constant_scale(query: Any, size: q.Dim, scale: Any) -> tuple[Any, float]:
    """A scale that is known only at run time is applied to the query instead."""
    if isinstance(scale, int | float):
        return query, float(scale)
    if scale is not None:
        return op.Mul(query, op.Cast(scale, to=query.dtype)), 1.0
    if isinstance(size, int):
        return query, 1 / math.sqrt(size)
    return op.Div(query, op.Sqrt(op.Cast(op.Shape(query, start=-1), to=query.dtype))), 1.0


def _repeat_heads(tensor: Any, query: Any, rank: int) -> Any:
    """Each head serves a run of consecutive query heads."""
    wanted, held = (op.Squeeze(op.Shape(x, start=-3, end=-2)) for x in (query, tensor))
    return op.Gather(tensor, op.Div(op.Range(0, wanted, 1), op.Div(wanted, held)), axis=rank - 3)


def _broadcast(tensors: list[Any], shapes: list[list[q.Dim]]) -> list[Any]:
    if all(q.same_dims(shape[:-2], shapes[0][:-2]) for shape in shapes):
        return tensors
    for other in list(tensors):
        target = op.Concat(op.Shape(other, end=-2), _ints(1, 1), axis=0)
        tensors = [op.Expand(tensor, target) for tensor in tensors]
    return tensors


def _with_rank(tensor: Any, rank: int, wanted: int) -> Any:
    return tensor if rank == wanted else op.Unsqueeze(tensor, list(range(wanted - rank)))


def _merge_outer(tensor: Any) -> Any:
    return op.Reshape(tensor, op.Concat(_ints(-1), op.Shape(tensor, start=-3), axis=0))

"""Fuse a decoder's attention with the update of its cache, for a step of any length.

    present = Concat(past, new);  WholeAttention(query, repeated present, mask)
        ->  GroupQueryAttention(query, new, past, mask as a bias)

The model's own mask stays, so padding and sliding windows hold. But the kernel also hides every
later token, so it does not fire unless a run has shown that the mask does too.

A later layer that shares the keys and values reads the kernel's present. For a single token, that
is the kernel again, with no new keys. In that form it refuses a batch of longer steps.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.builder import Builder, replace, typed_like
from export_model.passes.lowering.attention import additive, mask_of
from export_model.passes.lowering.kv_cache import CachedAttention, FuseCache, caches_of
from export_model.passes.lowering.multi_head import Heads
from export_model.targets.target import Algorithms, Measure

_HIDDEN = -9e3
"""A float mask hides a key with this or less."""
_NEVER_LOOKS_AHEAD = "causal"


def causal_attentions(model: ir.Model, measure: Measure) -> Algorithms:
    """Record, for each attention with a cache, whether all samples' masks hide later tokens."""

    def looking_ahead(b: Builder, node: ir.Node) -> ir.Value | None:
        if not caches_of(node) or (mask := mask_of(b, node)) is None:
            return None
        queries, keys = (b.vector(b.size(q.operand(node, index), 1)) for index in (0, 1))
        places = b.Unsqueeze(b.Add(b.arange(queries), b.Sub(keys, queries)), [1])
        later = b.Greater(b.arange(keys), places)
        if mask.dtype == q.BOOL:
            return b.cast(b.And(mask, later), q.FLOAT)
        # A padded row with a finite fill throughout hides nothing, and the kernel differs there.
        top = b.ReduceMax(mask, [-1])
        filled = b.And(b.Less(top, _HIDDEN), b.Greater(top, -math.inf))
        return b.cast(b.Or(b.And(b.Greater(mask, _HIDDEN), later), filled), q.FLOAT)

    if not any(map(caches_of, model.graph)):
        return {}
    return {f"{_NEVER_LOOKS_AHEAD} {name}": not x for name, x in measure(looking_ahead).items()}


class FuseCachedAttention(FuseCache):
    def obstacle(self, node: ir.Node, heads: Heads) -> str | None:
        if node.outputs[0].dtype != q.FLOAT:
            return "the kernel needs fp32"
        if not self._algorithms.get(f"{_NEVER_LOOKS_AHEAD} {node.name}"):
            return "it is not known to hide later tokens"
        return None

    def fuse(self, attention: CachedAttention) -> list[ir.Value]:
        b = attention.builder
        mask = mask_of(b, attention.node)
        assert mask is not None
        bias, has_key = additive(b, mask, q.FLOAT)
        lengths = attention.per_sequence(attention.length)
        result, *presents = attention.kernel(b, attention.whole_bias(bias), lengths)
        return [b.Mul(result, attention.by_token(has_key)), *presents]

    def fuse_shared(self, attention: CachedAttention, presents: Sequence[ir.Value]) -> None:
        outer, node, heads = attention.builder, attention.node, attention.heads
        if q.attr(node, "scale") <= 0 or (mask := mask_of(outer, node)) is None:
            return
        bias, has_key = additive(outer, mask, q.FLOAT)
        bias, has_key = attention.whole_bias(bias), attention.by_token(has_key)

        def one_token(b: Builder) -> list[ir.Value]:
            nothing = b.Slice(attention.query, [0, 0], [0, attention.kv_heads * heads.size], [1, 2])
            kernel = b.node(
                "GroupQueryAttention",
                *(attention.query, nothing, nothing, *presents),
                *(attention.last_positions, attention.total_scalar, *[None] * 3, bias),
                domain=ops.MICROSOFT,
                num_heads=heads.number,
                kv_num_heads=attention.kv_heads,
                scale=q.attr(node, "scale"),
            )
            return [
                attention.typed_result(b.Mul(attention.typed_result(kernel.outputs[0]), has_key))
            ]

        def several(b: Builder) -> list[ir.Value]:
            # The presents may be buffers that are longer than their declared shape.
            shape = [(q.dims(presents[0]) or [None])[0], attention.kv_heads, None, heads.size]
            used = [
                typed_like(b.Slice(x, [0], attention.total_length, [2]), x, shape) for x in presents
            ]
            return [attention.typed_result(attention.unfused(b, used))]

        (result,) = outer.branch(outer.Equal(attention.length, 1), one_token, several)
        replace(node.outputs[0], outer.Reshape(attention.typed_result(result), [0, 0, *heads[:2]]))
        self.chose("shared caches", node, "GroupQueryAttention")
